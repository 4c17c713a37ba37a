"""Native threads, and the C library's functions that generated code calls."""

import ctypes
import os
import signal

from strop.errors import StropError

_libc = ctypes.CDLL(None)

# Generated code declares these by name; they are found among the process's own symbols.
WAIT, WAKE, YIELD, CLOCK, PROCESSOR = "sem_wait", "sem_post", "sched_yield", "clock_gettime", "sched_getcpu"


def create_semaphore(address: int) -> None:
    _libc.sem_init(ctypes.c_void_p(address), 0, 0)


def start_thread(function: int, argument: int) -> None:
    """Run native `function(argument)` on a thread that Python knows nothing of, and that takes no signals."""
    handle = ctypes.c_ulong()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGILL})
    try:
        error = _libc.pthread_create(ctypes.byref(handle), None, ctypes.c_void_p(function), ctypes.c_void_p(argument))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    if error:
        raise StropError(f"Cannot start a thread: {os.strerror(error)}.", remedy="Ask for fewer threads.")
    _libc.pthread_detach(handle)
