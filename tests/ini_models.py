"""Small INI models, written from one line for each layer."""

import os
from pathlib import Path

import numpy as np
import pytest

import strop

CORPUS = Path(os.environ.get("STROP_CORPUS", Path(__file__).resolve().parents[2] / "shared" / "data")) / "nntrainer"
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason=f"NNTrainer's files are not in {CORPUS}")


def ini_text(*layers, model="loss=mse", optimizer="type=sgd learning_rate=1"):
    """Each layer is "name type key=value ..."."""
    sections = {"Model": model.split(), "Optimizer": optimizer.split()}
    for layer in layers:
        name, kind, *keys = layer.split()
        sections[name] = [kind if "=" in kind else f"type={kind}", *keys]
    return "".join(
        f"[{name}]\n" + "".join(f"{key}\n" for key in keys)
        for name, keys in sections.items()
        if keys or name == "Model"
    )


def load(folder, *layers, backend="reference", threads=None, **sections):
    path = folder / "net.ini"
    path.write_text(ini_text(*layers, **sections))
    return strop.load(path, backends=[backend], threads=threads)


def drawn(tensors, samples, seed=0):
    random = np.random.default_rng(seed)
    return tuple(random.uniform(0.1, 1.9, (samples, *each.shape[1:])).astype(np.float32) for each in tensors)


def weights_of(model):
    return dict(model.weights.items())
