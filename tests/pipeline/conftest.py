import threading

import pytest

from strop.pipeline import custom


@pytest.fixture(autouse=True)
def tidy(tmp_path, monkeypatch):
    """Each test has a folder and a registry of its own, and must leave no thread."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(custom, "_registry", {})
    before = set(threading.enumerate())

    def new_threads():
        return [each for each in set(threading.enumerate()) - before if each.name.startswith("strop-")]

    yield new_threads
    assert not new_threads()
