import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import normal
from text_models import classifier, judge, write

import strop
from strop.runtime.cache import Cache, building

SUM_AND_DIFFERENCE = "(float[N, 2] a, int32[N, 2] b) => (float[N, 2] sum, float[N, 2] gap) {"
SUM_AND_DIFFERENCE += " c = Cast<to = 1>(b) sum = Add(a, c) gap = Sub(a, c) }"


def test_importing_strop_and_asking_for_help_load_nothing_heavy():
    code = "import sys, strop.cli; print(*sorted({'numpy', 'onnx', 'llvmlite', 'rich'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_every_public_name_exists():
    assert all(getattr(strop, name) for name in strop.__all__)
    assert not hasattr(strop, "nothing")


def test_tensors_are_described_as_the_file_declares_them(tmp_path):
    model = strop.load(str(classifier(tmp_path, "N")))
    assert isinstance(model.inputs, strop.TensorsInfo)
    assert list(model.inputs) == [("x", np.float32, (None, 2, 2))]
    assert model.outputs[0].shape == (None, 3)
    assert model.labels is None


def test_several_inputs_and_outputs(tmp_path):
    model = strop.load(write(tmp_path, SUM_AND_DIFFERENCE))
    assert_array_equal(model([[1.5, 2]], [[1, 1]]), ([[2.5, 3]], [[0.5, 1]]))
    named = model.run({"b": [[1, 1]], "a": [[1.5, 2]]})
    assert {name: y.tolist() for name, y in named.items()} == {"sum": [[2.5, 3]], "gap": [[0.5, 1]]}
    assert list(named) == ["sum", "gap"]


def test_awkward_arrays_are_accepted_and_left_alone(tmp_path):
    model, x = strop.load(classifier(tmp_path)), normal(4, 2, 2)
    first = model(x)
    expected = first.copy()
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)  # read-only too
    for each in (x.astype(np.float64), x.astype(">f4"), np.asfortranarray(x), misaligned, x.tolist()):
        assert_array_equal(model(each), expected)
    model(x + 1)
    assert_array_equal(first, expected)
    assert_array_equal(x, normal(4, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m([[1, 2]]), r"inputs are \['a', 'b'\], but 1"),
        (lambda m: m.run({"a": 1, "c": 2}), r"inputs \['a', 'b'\], but got \['a', 'c'\]"),
        (lambda m: m([[1, 2]], [[0.5, 1]]), "'b' takes int32 values, which cannot hold 0.5"),
        (lambda m: m([[1, 2]], [[2**40, 1]]), "cannot hold 1099511627776"),
        (lambda m: m([["1", "2"]], [[1, 1]]), "'a' must hold real numbers"),
        (lambda m: m([[1, 2], [3]], [[1, 1]]), "'a' is not an array"),
        (lambda m: m(np.ones((0, 2)), np.ones((0, 2))), "no samples"),
    ],
)
def test_bad_calls_are_named(tmp_path, call, message):
    with pytest.raises(strop.StropError, match=message):
        call(strop.load(write(tmp_path, SUM_AND_DIFFERENCE)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"threads": 0}, "threads"), ({"precision": "half"}, "'half'"), ({"backends": ["gpu"]}, "'gpu'")],
)
def test_bad_settings_are_named(tmp_path, keywords, message):
    with pytest.raises(strop.StropError, match=message):
        strop.load(classifier(tmp_path), **keywords)


def test_damaged_and_unsupported_files_are_named(tmp_path):
    path = classifier(tmp_path)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(strop.StropError, match=path.name):
        strop.load(path)
    with pytest.raises(strop.StropError, match="Unheard"):
        strop.load(classifier(tmp_path, ending="Unheard"))(normal(1, 2, 2))


def test_weights_are_snapshots_and_can_be_set_after_compiling(tmp_path):
    model, x = strop.load(classifier(tmp_path)), normal(1, 2, 2)
    assert list(model.weights) == ["w1", "b1", "w2", "b2"]
    model(x)
    before = model.weights["w2"]
    model.weights["w2"] = np.arange(15).reshape(5, 3) / 10
    assert_array_equal(before, normal(5, 3))
    assert not before.flags.writeable
    model.save(tmp_path / "saved.onnx")
    assert_allclose(model(x), judge(tmp_path / "saved.onnx", x)[0], rtol=1e-5)
    with pytest.raises(strop.StropError, match=r"'w2' has the shape \[5, 3\], not \[3\]"):
        model.weights["w2"] = np.ones(3)
    with pytest.raises(strop.StropError, match="no weight 'w3'"):
        model.weights["w3"] = 1
    assert model.weights.get("w3") is None


def test_replacing_the_head_drops_compiled_programs(tmp_path):
    model, x = strop.load(classifier(tmp_path)), normal(1, 2, 2)
    model(x)
    model.replace_head(["cat", "dog"])
    model.save(tmp_path / "pets.onnx")
    assert model.outputs[0].shape == (1, 2)
    assert strop.load(tmp_path / "pets.onnx").labels == model.labels == ["cat", "dog"]
    assert_allclose(model(x), judge(tmp_path / "pets.onnx", x)[0], rtol=1e-5)
    for wrong in (0, [], "cat", ["cat", "cat"], [1, 2], 2.5):
        with pytest.raises(strop.StropError):
            model.replace_head(wrong)


def test_many_threads_share_a_model_from_its_first_call(tmp_path):
    path = classifier(tmp_path, "N")
    model, inputs = strop.load(path), [normal(1 + seed % 3, 2, 2, seed=seed) for seed in range(300)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model, inputs))
    assert_allclose(np.concatenate(results), judge(path, np.concatenate(inputs))[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_old_programs_and_compiles_new_ones(tmp_path):
    model, x = strop.load(classifier(tmp_path), threads=2), normal(6, 2, 2)
    expected = model(x)

    def child():
        assert_array_equal(model(x), expected)
        assert_allclose(model(x[:5]), expected[:5], atol=1e-6)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with building:  # as if this thread were compiling while another forks
        forking = threading.Thread(target=process.start)
        forking.start()
        forking.join()
    process.join(60)
    assert process.exitcode == 0


def test_the_cache_forgets_what_was_used_longest_ago():
    built, cache = [], Cache(2)
    for key in "abacab":
        cache.get(key, built.append, key)
    assert built == list("abcb")
    assert len(cache) == 2
