"""What generated code owes its users: its own memory only, the same bits each time, and a quiet, unchanged host."""

import copy
import ctypes
import math
import mmap
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import CASES, assert_close, each_case

from strop import StropError
from strop.backends import create_backend
from strop.backends.cpu import workspace
from strop.backends.cpu.cache import KernelCache
from strop.backends.cpu.race import Race
from strop.compiler.backend import Program
from strop.compiler.steps import HostCall
from strop.errors import DeadlineError
from strop.graph import ops
from strop.graph.control import Cond, While, cond, while_loop
from strop.graph.core import Variable, trace
from strop.graph.elementwise import Elementwise
from strop.graph.host import Host
from strop.graph.indexing import Scatter, ScatterAdd
from strop.graph.ordering import Argsort
from strop.graph.types import type_of
from strop.system.cpus import cpu_quota
from strop.system.deadline import time_limit
from strop.system.groups import group_folders

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 200, 200), np.float32)


def compiled(function, *arrays, threads=2, updated=(), backend="cpu"):
    return create_backend(backend, threads).compile(Program(trace(function, map(type_of, arrays)), updated))


def network(x, w):
    return [ops.softmax(ops.tanh(x @ w) @ w), ops.sum(x @ w, 0)]


def fenced(size, at_end=True):
    """Bytes full of NaN, with a page that cannot be touched on each side."""
    pages = -(-size // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - size if at_end else mmap.PAGESIZE
    return memory[start : start + size]


@each_case([case.with_gradients() if case.has_gradients else case for case in CASES])
def test_kernels_touch_only_their_own_memory(case, monkeypatch):
    graph = case.graph()
    expected = create_backend("reference", 1).compile(Program(graph))(*case.inputs)
    for at_end in (True, False):
        monkeypatch.setattr(workspace, "aligned_empty", lambda size, at_end=at_end: fenced(size, at_end))
        inputs = [fenced(x.nbytes, at_end).view(x.dtype).reshape(x.shape) for x in case.inputs]
        for guarded, x in zip(inputs, case.inputs, strict=True):
            guarded[...] = x
        executable = create_backend("cpu", 2).compile(Program(graph))
        assert_close(executable(*inputs), expected, 2e-5)


@each_case(CASES)
def test_only_sorting_and_host_calls_leave_generated_code(case):
    plan = create_backend("cpu", 1).compile(Program(case.graph())).plan
    calls = [x.node for step in plan.main.steps for x in step.walk() if isinstance(x, HostCall)]
    assert [x for x in calls if not isinstance(x.primitive, Argsort | Host)] == []


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [ops.take, lambda x, at: ScatterAdd(0, (5,))(x[:2], at), lambda x, at: Scatter(0)(x, at, x[:2])],
    ids=["gather", "scatter_add", "scatter"],
)
def test_an_index_out_of_range_is_refused(function, index):
    table, fine = np.arange(5, dtype=np.float32), np.array([1, -1])
    executable = compiled(function, table, fine)
    with pytest.raises(StropError, match=f"index {index} is out of range"):
        executable(table, np.array([1, index]))
    assert_close(executable(table, fine), compiled(function, table, fine, backend="reference")(table, fine), 0)


def test_a_branch_that_is_not_taken_cannot_fail():
    table, index = np.arange(5, dtype=np.float32), np.array([9])
    function = lambda x, at: cond(at < 5, lambda: [ops.take(x, at)], lambda: [-x[1:2]])  # noqa: E731
    assert isinstance(trace(function, map(type_of, (table, index))).outputs[0].node.primitive, Cond)
    assert compiled(function, table, index)(table, index)[0].tolist() == [-1]


def test_integer_division_never_traps():
    a, b = np.array([7, -(2**31), -7], np.int32), np.array([0, -1, 2], np.int32)
    quotient, rest = compiled(lambda a, b: [ops.divide(a, b), ops.fmod(a, b)], a, b)(a, b)
    assert (quotient.tolist(), rest.tolist()) == ([0, -(2**31), -3], [0, 0, -1])


def test_runs_give_the_same_bits_from_any_thread():
    executable, other = compiled(network, X, W), compiled(network, X, W)
    first = [y.tobytes() for y in executable(X, W)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda at: (executable, other)[at % 2](X, W), range(40)))
    assert all([y.tobytes() for y in each] == first for each in results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_program_works_after_fork():
    executable = compiled(network, X, W)
    expected = executable(X, W)[0].tobytes()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(executable(X, W)[0].tobytes() != expected)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_idle_workers_sleep():
    compiled(network, X, W)(X, W)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1  # one spinning thread would add 0.3


def test_the_floating_point_mode_is_restored():
    compiled(network, X, W)(X, W)
    assert np.float32(1e-38) * np.float32(0.01) > 0


def endless(counter):
    def function(x, w):
        flag = ops.sum(x * x) > 0
        _, y = while_loop(lambda carried: [carried[0], ops.tanh(carried[1] @ w)], [flag, x])
        assert isinstance(y.node.primitive, While)
        return [y, counter.value + ops.sum(y) * 0 + 1]

    return function


@pytest.mark.parametrize(("backend", "threads"), [("cpu", 1), ("cpu", 2), ("reference", 1)])
def test_a_time_limit_stops_a_run_and_changes_nothing(backend, threads):
    counter = Variable("counter", np.zeros((), np.float32))
    executable = compiled(endless(counter), X, W, threads=threads, updated=(counter,), backend=backend)
    with pytest.raises(DeadlineError), time_limit(0.02):
        executable(X, W)
    assert counter.read() == 0
    executable(X * 0, W)
    assert counter.read() == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_reaches_an_endless_loop(threads):
    counter = Variable("counter", np.zeros((), np.float32))
    executable = compiled(endless(counter), X, W, threads=threads, updated=(counter,))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            executable(X, W)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert counter.read() == 0


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "erf"])
def test_polynomials_are_within_three_units_in_the_last_place(name):
    anywhere = RANDOM.integers(1 << 32, size=100_000).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [anywhere, RANDOM.uniform(-5, 5, 100_000), [0, np.inf, -np.inf, np.nan, 1, -1]], dtype=np.float32
    )
    x = x[~(abs(x) < np.finfo(np.float32).tiny) | (x == 0)]
    (actual,) = compiled(Elementwise(name), x)(x)
    with np.errstate(all="ignore"):
        exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    usual = np.isfinite(rounded) & (abs(rounded) > 2 * np.finfo(np.float32).tiny)
    assert (abs(actual[usual] - exact[usual]) / np.spacing(abs(rounded[usual]))).max() <= 3
    np.testing.assert_allclose(actual[~usual], rounded[~usual], rtol=0, atol=3e-38)


def test_a_damaged_cache_entry_is_not_used(tmp_path):
    cache = KernelCache(str(tmp_path))
    cache.put("key", b"code")
    assert cache.get("key") == b"code"
    (entry,) = cache.folder.iterdir()
    (cache.folder / entry.name.replace("key", "other")).write_bytes(entry.read_bytes())
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (cache.get("key"), cache.get("other")) == (None, None)


def test_the_cache_is_private_and_bounded(tmp_path):
    cache = KernelCache(str(tmp_path), limit=20_000)
    for key in range(100):
        cache.put(str(key), bytes(1000))
    assert cache.folder.stat().st_mode & 0o077 == 0
    assert 10_000 < sum(entry.stat().st_size for entry in cache.folder.iterdir()) <= 20_000


def test_kernels_compile_without_a_writable_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STROP_CACHE", str(tmp_path / "file" / "cache"))
    x = np.ones(1237, np.float32)
    assert compiled(lambda x: x * 1237, x)(x)[0][-1] == 1237


def test_the_tightest_quota_of_the_containers_counts(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "a" / "cpu.max").write_text("250000 100000\n")
    (tmp_path / "a" / "b" / "cpu.max").write_text("max 100000\n")
    assert [cpu_quota(group_folders("cpu", tmp_path, each)) for each in ("0::/a/b", "0::/")] == [2.5, math.inf]


def test_arrays_that_do_not_fit_never_reach_a_kernel():
    executable = compiled(network, X, W)
    unaligned = np.frombuffer(bytes(X.nbytes + 1), np.float32, offset=1).reshape(X.shape)
    misfits = [X.T, X[:-1], X[None], X.astype(np.int32), X.astype(">f4"), unaligned, np.ma.array(X), X.tolist(), None]
    assert [executable.attempt((x, W)) for x in misfits] == [None] * len(misfits)
    assert (executable.attempt((X,)), executable.attempt((X, W, W))) == (None, None)
    with pytest.raises(ValueError, match="C-contiguous"):
        executable(X.T, W)
    assert_close(executable.attempt((X.view(copy.deepcopy(X.dtype)), W)), executable(X, W), 0)
    counts = np.arange(3, dtype=np.longlong)
    assert compiled(lambda x: x + 1, counts.astype(np.long))(counts)[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(("early", "late", "best"), [(2, 2, 1), (0.5, 0.5, 4), (0.5, 1000, 1)])
def test_a_short_program_keeps_to_the_quicker_team(early, late, best):
    """One thread takes 1, and the team what the parameters say, before and after call 5,000."""
    race, teams = Race(4), []
    for call in range(6000):
        teams.append(race.threads)
        seconds = 1 if race.threads == 1 else early if call < 5000 else late
        race.quiet -= 1
        if race.quiet < 0 or seconds > race.alarm:
            race.record(seconds)
    assert teams[5000:].count(best) > 950
