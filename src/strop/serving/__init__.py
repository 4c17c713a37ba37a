"""The model registry, the two protocols that reach it, and their clients."""

from strop.errors import needing

with needing("serve", "Serving"):
    from strop.formats.samediff.messages import FlatConfiguration, OutputMode, ProfilingMode
    from strop.serving.client import Client
    from strop.serving.errors import ServingError, Status
    from strop.serving.graph_client import GraphClient, InferenceRequest
    from strop.serving.limits import Limits
    from strop.serving.registry import Registry
    from strop.serving.server import Server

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
