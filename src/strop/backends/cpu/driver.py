"""The native code that runs a whole program: a loop over a table of instructions, on every thread of a team.

It is the same for all programs, so a new program compiles only the kernels that are new. All of its structures are
arrays of 64-bit words, laid out by the enumerations below. An operand is a pair (slot, offset): each thread has a
table of base addresses, and loops move some of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto

import numpy as np

from strop.backends.cpu.builder import BYTE, Builder, Pointer, Reg
from strop.backends.cpu.schedule import SCRATCH_BYTES
from strop.graph.types import INT32, INT64, Array, DType, TensorType
from strop.system import threads


class _Words(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Slot(_Words):
    ZERO = auto()  # for absolute addresses
    JOB = auto()
    SCRATCH = auto()
    ARENA = auto()
    BROKEN = auto()  # not an address: set when a test has ended the innermost loop
    ARGUMENTS = auto()  # the caller's arrays, then the loops' cursors


class Job(_Words):
    FAULT = auto()  # a `Fault`, or the address of the instruction that failed; kernels are skipped once it is set
    AGREED = auto()  # that word as it was at the last barrier, which is the same for the whole team
    INDEX = auto()  # the index that was out of range,
    LENGTH = auto()  # and of what
    START = auto()
    END = auto()
    SLOTS = auto()
    ARGUMENTS = auto()
    THREADS = auto()
    POOL = auto()
    SCRATCH = auto()
    ARENA = auto()
    TIMED = auto()
    ARRAYS = auto()  # a Python tuple, for the time of one call
    EXPECTED = auto()  # what they must be like; see `expectations`
    DEADLINE = auto()  # on the monotonic clock, in nanoseconds; 0 for none
    COMMIT = auto()  # the first instruction that changes a variable; from there on the deadline does not count
    POLLED = auto()  # when a loop last looked for signals
    RAISED = auto()  # the three objects of a signal handler's exception
    RAISED_VALUE = auto()
    RAISED_TRACEBACK = auto()


class Fault(_Words):
    NONE = auto()
    MISFIT = auto()
    HOST = auto()
    EXPIRED = auto()
    SIGNAL = auto()


class Op(_Words):
    KERNEL = auto()
    BARRIER = auto()
    LOOP = auto()
    TEST = auto()  # has the wanted value as its count, and one operand


class Field(_Words):
    """Of an instruction. A barrier has only the first two."""

    OP = auto()
    WORDS = auto()  # a loop's include its body
    OWNER = auto()  # the one thread that runs it, or one of the two values below
    COUNT = auto()  # tasks, or steps
    FUNCTION = auto()
    NANOSECONDS = auto()
    OPERANDS = auto()


SHARED = -1  # the team divides a kernel's tasks, or goes through each step of a loop together
DIVIDED = -2  # each thread takes whole steps of a loop
CURSORS = Field.FUNCTION  # a loop has a number of cursors there, and the cursors in place of operands


class CursorField(_Words):
    SLOT = auto()
    PARENT = auto()
    OFFSET = auto()
    PER_STEP = auto()
    PER_THREAD = auto()


# The pool is a row of these many words for each thread. Thread 0's holds the barrier; each field has its own line.
ROW = 32
ARRIVED, GENERATION, PATIENCE = 0, 16, 24
STATE, WORK, NUMBER, LEADER, SEMAPHORE = 0, 1, 2, 3, 16
SPINNING, BUSY, ASLEEP = range(3)
# How often a thread looks before it sleeps, or at a barrier yields: some hundreds of microseconds. But if a worker
# finds itself on the leader's processor, then whoever spins is holding up the very thread that it waits for.
PATIENT, CROWDED = 1 << 14, 1

_POLL_NANOSECONDS = 50_000_000

# Flush-to-zero and denormals-are-zero, with every exception masked. x86 takes a slow path for each denormal.
_FAST_FLOATS = 0x9FC0


@contextmanager
def kernel_function(code: Builder) -> Iterator[tuple[Sequence[Pointer], Reg, Reg]]:
    """Every kernel is `kernel(instruction, bases, first task, stop)`, called with at least one task."""
    with code.function("kernel", INT64, INT64, None, None) as (instruction, bases, first, stop):
        scratch = code.pointer(code.read(bases, Slot.SCRATCH), BYTE)
        yield (instruction, bases, scratch), first, stop


def operand_pointer(code: Builder, call: Sequence[Pointer], operand: int, dtype: DType) -> Pointer:
    instruction, bases, _ = call
    slot, offset = (code.read(instruction, Field.OPERANDS + 2 * operand + word) for word in range(2))
    return code.pointer(code.read(bases, slot) + offset, dtype)


def scratch_pointer(code: Builder, call: Sequence[Pointer]) -> Pointer:
    return call[2]


def report_fault(code: Builder, call: Sequence[Pointer], index: Reg, length: int) -> None:
    instruction, bases, _ = call
    job = code.pointer(code.read(bases, Slot.JOB), INT64)
    with code.when(_exchange_if(code, code.offset(job, Job.FAULT), 0, code.address(instruction))):
        code.write(job, Job.INDEX, index)
        code.write(job, Job.LENGTH, length)


def driver(code: Builder) -> None:
    _barrier(code)
    _interpret(code)
    _work(code)
    _serve(code)
    _launch(code)


def _peek(code: Builder, word: Pointer) -> Reg:
    return code.emit(f"load atomic i64, {word} acquire, align 8", INT64)


def _atomic(code: Builder, operation: str, word: Pointer, value: int) -> Reg:
    return code.emit(f"atomicrmw {operation} {word}, i64 {value} seq_cst", INT64)


def _exchange_if(code: Builder, word: Pointer, old: int, new: Reg | int) -> Reg:
    pair = code.emit(f"cmpxchg {word}, i64 {old}, {code.integer(new)} seq_cst seq_cst", INT64)
    return code.emit(f"extractvalue {{i64, i1}} {pair.name}, 0", INT64).equals(old)


def _spin(code: Builder, pool: Pointer, word: Pointer, unchanged: Reg | int) -> Reg:
    """Watch a word for a while. Returns whether it is still unchanged."""
    patience = _peek(code, code.offset(pool, PATIENCE))

    def look(values: list[Reg]) -> tuple[Reg, list[Reg]]:
        if code.target.is_x86:
            code.call("llvm.x86.sse2.pause", None)
        else:
            code.call("llvm.aarch64.isb", None, code.constant(15, INT32))
        return _peek(code, word).equals(unchanged) & (values[0] < patience), [values[0] + 1]

    code.repeat([code.constant(0)], look)
    return _peek(code, word).equals(unchanged)


def _processor(code: Builder) -> Reg:
    return code.convert("sext", code.call(threads.PROCESSOR, (INT32, 1)), INT64)


def _barrier(code: Builder) -> None:
    with code.function("barrier", INT64) as (job,):
        pool = code.pointer(code.read(job, Job.POOL), INT64)
        generation, team = code.offset(pool, GENERATION), code.read(job, Job.THREADS)
        current = _peek(code, generation)
        last = (_atomic(code, "add", code.offset(pool, ARRIVED), 1) + 1).equals(team)
        with code.when(last):
            code.write(pool, ARRIVED, 0)
            code.write(job, Job.AGREED, code.read(job, Job.FAULT))
            _atomic(code, "add", generation, 1)

        def wait(_: list[Reg]) -> tuple[Reg, list[Reg]]:
            waiting = _spin(code, pool, generation, current)
            with code.when(waiting):  # someone has lost their processor; offer ours
                code.call(threads.YIELD, (INT32, 1))
            return waiting, []

        with code.when(last ^ 1):
            code.repeat([], wait)


def _interpret(code: Builder) -> None:
    """Run the instructions from `start` to `end` as thread `me` of `team`."""
    with code.function("interpret", None, None, INT64, None, None) as (start, end, bases, me, team):
        job = code.pointer(code.read(bases, Slot.JOB), INT64)
        clock = Pointer(code.emit("alloca [2 x i64]", INT64).name, INT64)

        fault = code.offset(job, Job.FAULT)

        def now() -> Reg:
            code.call(threads.CLOCK, (INT32, 1), code.constant(1, INT32), clock)
            return code.read(clock, 0) * 10**9 + code.read(clock, 1)

        def stamp(instruction: Pointer, sign: int) -> None:
            with code.when(code.read(job, Job.TIMED).differs(0)):
                code.emit(
                    f"atomicrmw add {code.offset(instruction, Field.NANOSECONDS)}, {now() * sign} monotonic", INT64
                )

        def expire(instruction: Pointer) -> None:
            deadline = code.read(job, Job.DEADLINE)
            counts = deadline.differs(0) & (code.address(instruction) < code.read(job, Job.COMMIT))
            with code.when(counts), code.when(now() > deadline):
                _exchange_if(code, fault, Fault.NONE, Fault.EXPIRED)

        def test(instruction: Pointer) -> Reg:
            """Whether the loop goes on. It may never end by itself, so the caller's thread looks out for Ctrl-C."""
            with code.when(code.read(bases, Slot.SCRATCH).equals(code.read(job, Job.SCRATCH))):
                _poll_signals(code, job, now())
            flag = code.read(operand_pointer(code, (instruction, bases, bases), 0, BYTE))
            holds = code.convert("zext", flag.differs(0), INT64).equals(code.read(instruction, Field.COUNT))
            return holds & code.select(team > 1, code.read(job, Job.AGREED), _peek(code, fault)).equals(Fault.NONE)

        def share(instruction: Pointer, divided: int) -> tuple[Reg, Reg]:
            """This thread's part of the tasks or steps."""
            owner, count = code.read(instruction, Field.OWNER), code.read(instruction, Field.COUNT)
            split = owner.equals(divided)
            mine = code.select((owner < 0) | owner.equals(me) | team.equals(1), count, 0)
            first, stop = ((count * each + team - 1) / team for each in (me, me + 1))
            return code.select(split, first, 0), code.select(split, stop, mine)

        def kernel(instruction: Pointer) -> None:
            first, stop = share(instruction, SHARED)
            expire(instruction)
            with code.when((first < stop) & _peek(code, fault).equals(Fault.NONE)):
                stamp(instruction, -1)
                function = code.pointer(code.read(instruction, Field.FUNCTION), INT64)
                code.lines.append(f"call void {function.name}({instruction}, {bases}, {first}, {stop})")
                stamp(instruction, 1)

        def loop(instruction: Pointer, following: Reg) -> None:
            together = code.read(instruction, Field.OWNER).equals(SHARED)
            cursors = code.offset(instruction, Field.OPERANDS)
            words = code.read(instruction, CURSORS) * len(CursorField)
            first, stop = share(instruction, DIVIDED)
            # With fewer steps than threads, some take none; the rest number their own memory from 0.
            seat = code.select(first < me, first, me)

            def step(values: list[Reg]) -> tuple[Reg, list[Reg]]:
                (number,) = values

                def move(at: Reg) -> None:
                    slot, parent, offset, per_step, per_thread = (code.read(cursors, at + x) for x in CursorField)
                    code.write(bases, slot, code.read(bases, parent) + offset + number * per_step + seat * per_thread)

                code.each(0, words, move, len(CursorField))
                body = code.address(code.offset(cursors, words))
                inner = code.select(together, me, 0), code.select(together, team, 1)
                code.call("interpret", None, body, following, bases, *inner)
                return (number + 1 < stop) & code.read(bases, Slot.BROKEN).equals(0), [number + 1]

            with code.when(first < stop):
                code.repeat([first], step)
            code.write(bases, Slot.BROKEN, 0)

        def one(values: list[Reg]) -> tuple[Reg, list[Reg]]:
            instruction = code.pointer(values[0], INT64)
            op, following = code.read(instruction, Field.OP), values[0] + code.read(instruction, Field.WORDS) * 8
            with code.when(op.equals(Op.KERNEL)):
                kernel(instruction)
            with code.when(op.equals(Op.BARRIER) & (team > 1)):
                code.call("barrier", None, job)
            with code.when(op.equals(Op.LOOP)):
                loop(instruction, following)
            with code.when(op.equals(Op.TEST)), code.when(test(instruction) ^ 1):
                code.write(bases, Slot.BROKEN, 1)
            return (following < end) & code.read(bases, Slot.BROKEN).equals(0), [following]

        with code.when(start < end):
            code.repeat([start], one)


def _poll_signals(code: Builder, job: Pointer, now: Reg) -> None:
    """Now and then let Python run its signal handlers. What one raises is kept in the job."""
    last = code.read(job, Job.POLLED)
    with code.when(now - last > _POLL_NANOSECONDS):
        code.write(job, Job.POLLED, now)
        with code.when(last.differs(0)):
            state = code.call("PyGILState_Ensure", (INT32, 1))
            with code.when(code.call("PyErr_CheckSignals", (INT32, 1)).differs(0)):
                code.call("PyErr_Fetch", None, *(code.offset(job, Job.RAISED + at) for at in range(3)))
                code.write(job, Job.FAULT, Fault.SIGNAL)
            code.call("PyGILState_Release", None, state)


def _work(code: Builder) -> None:
    """One thread's whole part in a job."""
    with code.function("work", INT64, None) as (job, me):
        mode = Pointer(code.emit("alloca [2 x i32]", INT64).name, INT32)
        bases = Pointer(code.emit(f"alloca i64, {code.read(job, Job.SLOTS)}", INT64).name, INT64)
        if code.target.is_x86:
            code.call("llvm.x86.sse.stmxcsr", None, mode)
            code.write(mode, 1, code.constant(_FAST_FLOATS, INT32))
            code.call("llvm.x86.sse.ldmxcsr", None, code.offset(mode, 1))
        code.write(bases, Slot.ZERO, 0)
        code.write(bases, Slot.BROKEN, 0)
        code.write(bases, Slot.JOB, code.address(job))
        code.write(bases, Slot.SCRATCH, code.read(job, Job.SCRATCH) + me * SCRATCH_BYTES)
        code.write(bases, Slot.ARENA, code.read(job, Job.ARENA))

        def find(at: Reg) -> None:
            code.write(bases, at + Slot.ARGUMENTS, code.read(_array(code, job, at), _Array.DATA))

        code.each(0, code.read(job, Job.ARGUMENTS), find)
        team = code.read(job, Job.THREADS)
        code.call("interpret", None, code.read(job, Job.START), code.read(job, Job.END), bases, me, team)
        with code.when(team > 1):
            code.call("barrier", None, job)
        if code.target.is_x86:
            code.call("llvm.x86.sse.ldmxcsr", None, mode)


def _serve(code: Builder) -> None:
    """A worker's life: spin for a while, then sleep, until there is a job."""
    with code.function("serve", INT64) as (row,):
        state, pool = code.offset(row, STATE), code.offset(row, code.read(row, NUMBER) * -ROW)

        def sleep(_: list[Reg]) -> tuple[Reg, list[Reg]]:
            return code.call(threads.WAIT, (INT32, 1), code.offset(row, SEMAPHORE)).differs(0), []

        def turn(_: list[Reg]) -> tuple[Reg, list[Reg]]:
            with code.when(_spin(code, pool, state, SPINNING)), code.when(_exchange_if(code, state, SPINNING, ASLEEP)):
                code.repeat([], sleep)
            _atomic(code, "xchg", state, SPINNING)
            patience = code.select(_processor(code).equals(code.read(row, LEADER)), CROWDED, PATIENT)
            with code.when(patience.differs(code.read(pool, PATIENCE))):
                code.write(pool, PATIENCE, patience)
            code.call("work", None, code.pointer(code.read(row, WORK), INT64), code.read(row, NUMBER))
            return code.constant(0).equals(0), []

        code.repeat([], turn)


class _Array(IntEnum):
    """The words of a NumPy array after its object header. Asking NumPy for them would take microseconds."""

    CLASS = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


_CONTIGUOUS_AND_ALIGNED = 0x101
_BYTE_ORDER = 10  # the place of that character in a dtype, after its header


def expectations(types: Sequence[TensorType]) -> Array:
    """For each array, a row of equal length: that length, its class, its dtype's class, its rank and its shape."""
    length = 4 + max((len(each.shape) for each in types), default=0)
    rows = [
        [length, id(np.ndarray), id(type(each.dtype)), len(each.shape), *each.shape, *[0] * length] for each in types
    ]
    return np.array([row[:length] for row in rows], np.int64)


def _array(code: Builder, job: Pointer, at: Reg) -> Pointer:
    items = code.pointer(code.read(job, Job.ARRAYS) + tuple.__basicsize__, INT64)
    return code.pointer(code.read(items, at) + object.__basicsize__, INT64)


def _check_arrays(code: Builder, job: Pointer) -> None:
    """Kernels trust their operands, so nothing is run on arrays that differ in any way from those expected."""
    table, count = code.pointer(code.read(job, Job.EXPECTED), INT64), code.read(job, Job.ARGUMENTS)

    @contextmanager
    def provided(condition: Reg) -> Iterator[None]:
        with code.when(condition ^ 1):
            code.write(job, Job.FAULT, Fault.MISFIT)
        with code.when(condition):
            yield

    def check(at: Reg) -> None:
        array, row = _array(code, job, at), code.offset(table, at * code.read(table))
        with provided(code.read(array, _Array.CLASS).equals(code.read(row, 1))):
            rank, flags = code.read(array, _Array.RANK) & 0xFFFFFFFF, code.read(array, _Array.FLAGS)
            dtype = code.pointer(code.read(array, _Array.DTYPE) + object.__basicsize__, INT64)
            alike = code.read(dtype, _Array.CLASS).equals(code.read(row, 2)) & rank.equals(code.read(row, 3))
            alike &= code.read(dtype._replace(dtype=BYTE), _BYTE_ORDER).differs(ord(">"))
            with provided(alike & (flags & _CONTIGUOUS_AND_ALIGNED).equals(_CONTIGUOUS_AND_ALIGNED)):
                shape = code.pointer(code.read(array, _Array.SHAPE), INT64)

                def compare(axis: Reg) -> None:
                    with code.when(code.read(shape, axis).differs(code.read(row, axis + 4))):
                        code.write(job, Job.FAULT, Fault.MISFIT)

                code.each(0, rank, compare)

    given = code.read(code.pointer(code.read(job, Job.ARRAYS) + object.__basicsize__, INT64))
    with provided(given.equals(count)):
        code.each(0, count, check)


def _launch(code: Builder) -> None:
    with code.function("launch", INT64, None) as (job, arrays):
        code.write(job, Job.ARRAYS, arrays)
        for word in (Job.FAULT, Job.AGREED, Job.POLLED):
            code.write(job, word, 0)
        pool = code.pointer(code.read(job, Job.POOL), INT64)

        def wake(worker: Reg) -> None:
            row = code.offset(pool, worker * ROW)
            code.write(row, WORK, code.address(job))
            code.write(row, LEADER, _processor(code))
            with code.when(_atomic(code, "xchg", code.offset(row, STATE), BUSY).equals(ASLEEP)):
                code.call(threads.WAKE, (INT32, 1), code.offset(row, SEMAPHORE))

        _check_arrays(code, job)
        with code.when(code.read(job, Job.FAULT).equals(Fault.NONE)):
            code.each(1, code.read(job, Job.THREADS), wake)
            code.call("work", None, job, code.constant(0))
