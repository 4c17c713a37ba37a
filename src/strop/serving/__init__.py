"""The model registry, the two protocols that reach it, and their clients."""

from strop.errors import StropError

try:
    from strop.formats.samediff.messages import FlatConfiguration, OutputMode, ProfilingMode
    from strop.serving.client import Client
    from strop.serving.errors import ServingError, Status
    from strop.serving.graph_client import GraphClient, InferenceRequest
    from strop.serving.limits import Limits
    from strop.serving.registry import Registry
    from strop.serving.server import Server
except ModuleNotFoundError as error:
    remedy = "In a clone of Strop, run: pip install '.[serve]'"
    raise StropError(f"Serving needs the package {error.name}.", remedy=remedy) from error

__all__ = [
    "Client",
    "FlatConfiguration",
    "GraphClient",
    "InferenceRequest",
    "Limits",
    "OutputMode",
    "ProfilingMode",
    "Registry",
    "Server",
    "ServingError",
    "Status",
]
