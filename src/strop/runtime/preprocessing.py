"""What a model file says about turning a picture, a sound or a text into its inputs."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from strop.errors import StropError, within
from strop.runtime.network import Network

if TYPE_CHECKING:
    from strop.data.preprocessing import Preprocessing
    from strop.data.settings import Setting

_TELLING_FIELDS = {"features": "sound", "tokenizer": "text"}


def declaration(network: Network) -> Setting:
    """The description that Strop stored, or else the normalisation in the file's own metadata."""
    file = network.file
    if file.preprocessing is not None and not file.preprocessing.lstrip().startswith("{"):
        # Anything else would be taken for the name of a file to read.
        raise StropError(f"The preprocessing in {file.path} is not a JSON object.", remedy="Set it again, or to None.")
    if file.preprocessing is None and (found := file.normalization.get(0)):
        return {"kind": "image", "mean": found.mean.tolist(), "std": found.deviation.tolist()}
    return file.preprocessing


def declared_preprocessing(network: Network) -> Preprocessing | None:
    from strop.data.settings import settings_of  # most calls of a model need no decoders

    if network.file.preprocessing is not None:
        with within(str(network.file.path)):
            kind = settings_of(declaration(network)).get("kind")
            return None if kind == "table" else settled_preprocessing(network, kind, None)  # it only names columns
    with suppress(StropError):  # a normalisation may be for other data than pictures of one size
        return settled_preprocessing(network, "image", None) if declaration(network) else None
    return None


def settled_preprocessing(network: Network, kind: str | None, setting: Setting) -> Preprocessing:
    from strop.data.settings import preprocessing_for, settings_of

    given, declared = settings_of(setting), declaration(network)
    told = (each for field, each in _TELLING_FIELDS.items() if field in given)
    kind = kind or given.get("kind") or next(told, None) or settings_of(declared).get("kind", "image")
    return preprocessing_for(network.inputs, kind, given, declared)
