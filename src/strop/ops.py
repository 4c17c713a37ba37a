"""The functions that a user's loss is written with."""

from strop.graph.ops import *  # noqa: F403
from strop.graph.ops import __all__ as __all__
