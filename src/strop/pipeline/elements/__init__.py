"""Every element. Importing a module registers those in it."""

from strop.pipeline.elements import (  # noqa: F401
    app,
    condition,
    converter,
    datarepo,
    decoder,
    files,
    filter,
    flow,
    joins,
    media,
    overlays,
    parts,
    patterns,
    query,
    streams,
    trainer,
    transform,
)
