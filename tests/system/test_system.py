"""Locks and files, which the rest of Strop takes on trust."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from text_models import classifier

import strop
from strop.runtime.network import Network
from strop.system.files import atomic_write


def test_a_model_that_is_being_built_holds_up_no_property_of_another(tmp_path):
    slow, other = (strop.load(classifier(tmp_path, "N")).network for _ in range(2))
    inside, go = threading.Event(), threading.Event()

    class Waiting(Network):
        def graph(self, types):  # as when another thread is building a program
            inside.set()
            go.wait()
            return super().graph(types)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(lambda: Waiting(slow.file, slow.backend).example_types)
        try:
            assert inside.wait(60)
            types = pool.submit(lambda: other.example_types).result(60)
        finally:
            go.set()
    assert first.result() == types


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "model.onnx")
    with pytest.raises(strop.StropError, match="not an ordinary file"), atomic_write(pipe) as file:
        file.write(b"weights")
    assert pipe.is_fifo()
    assert list(tmp_path.iterdir()) == [pipe]
