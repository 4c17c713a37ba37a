"""A value that an input's type cannot hold is blamed on its sample."""

import numpy as np
import pytest
from text_models import write

import strop
from strop.data import Indexed

GRAPH = """(int8[n, 4] x) => (float[n, 2] y) {
    real = Cast<to = 1>(x)
    y = MatMul(real, weight)
}"""
WAYS = {
    "step": lambda trainer, x, y: trainer.step(x, y),
    "arrays": lambda trainer, x, y: trainer.fit((x, y), batch_size=4),
    "one batch": lambda trainer, x, y: trainer.fit((x, y)),
    "data set": lambda trainer, x, y: trainer.fit(Indexed(list(zip(x, y, strict=True))), batch_size=4),
    "evaluation": lambda trainer, x, y: trainer.evaluate((x, y)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [np.nan, 300])
def test_the_error_names_the_sample(tmp_path, way, value):
    model = strop.load(write(tmp_path, GRAPH, weight=np.ones((4, 2), np.float32)), backends=["reference"])
    x = np.ones((10, 4), np.float32)
    x[7, 2] = value
    with pytest.raises(strop.StropError, match=r"^Sample 7\b.*'x'"):
        WAYS[way](strop.Trainer(model), x, np.arange(10) % 2)
