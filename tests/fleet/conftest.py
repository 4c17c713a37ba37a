"""The tests that start Flower or Ray run only where neither can reach another machine."""

import importlib.util
import os
import socket

import pytest


def pytest_runtest_setup(item):
    for mark in item.iter_markers("engine"):
        (package,) = mark.args
        offline = [name for _, name in socket.if_nameindex()] == ["lo"]
        if not (importlib.util.find_spec(package) and offline and os.environ.get("FLWR_TELEMETRY_ENABLED") == "0"):
            pytest.skip(f"needs {package} and a network with only loopback: run `make test-fleet`")
