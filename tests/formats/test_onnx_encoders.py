"""A text encoder with no head is given one, which ONNX Runtime runs too."""

import numpy as np
import pytest
from click.testing import CliRunner
from text_models import judge, write

import strop
from strop.cli import main
from strop.data import Arrays

TABLE = np.random.default_rng(0).normal(size=(12, 6)).astype(np.float32)
IDS = np.random.default_rng(1).integers(12, size=(32, 5))
MASK = (np.arange(5) <= np.arange(32)[:, None] % 5).astype(np.int64)


def encoder(folder, output="last_hidden_state"):
    graph = f"""(int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 6] {output}) {{
        embedded = Gather(table, input_ids)
        mixed = MatMul(embedded, weight)
        {output} = Add(embedded, mixed)
    }}"""
    return strop.load(write(folder, graph, table=TABLE, weight=np.eye(6, dtype=np.float32)), backends=["reference"])


def test_the_new_head_reads_the_mean_of_the_tokens_that_are_not_padding(tmp_path):
    model = encoder(tmp_path)
    model.replace_head(["a", "b", "c"])
    mean = (2 * TABLE[IDS] * MASK[..., None]).sum(1) / MASK.sum(1, keepdims=True)
    np.testing.assert_allclose(model(IDS, MASK), mean @ model.weights["head/weight"], atol=1e-5)
    model.add_classes(["d"])
    assert model(IDS, MASK).shape == (32, 4)


def test_a_trainer_made_earlier_follows_the_new_head(tmp_path):
    model = encoder(tmp_path)
    trainer, data = strop.Trainer(model, train="lora:2"), ((IDS, MASK), IDS[:, 0] % 2)
    model.replace_head(["even", "odd"])
    history = trainer.fit(data, epochs=8)
    assert history[-1]["loss"] < history[0]["loss"]
    model.save(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(judge(tmp_path / "tuned.onnx", IDS, MASK)[0], model(IDS, MASK), atol=1e-5)


def test_other_outputs_for_each_token_are_not_pooled(tmp_path):
    with pytest.raises(strop.StropError, match="Cannot replace the head"):
        encoder(tmp_path, "tags").replace_head(3)


def test_an_encoder_has_no_classes_to_mistake_for_the_datas(tmp_path):
    model, data = encoder(tmp_path), Arrays((IDS, MASK), IDS[:, 0] % 2)
    data.classes = ["0", "1"]
    strop.Trainer(model).fit(data, epochs=1)
    assert model.labels == ["0", "1"]


def test_only_a_model_that_had_classes_is_said_to_lose_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder(tmp_path).save("bare.onnx")
    np.savez("data.npz", input_ids=IDS, attention_mask=MASK, y=IDS[:, 0] % 2)
    train = "train {}.onnx data.npz -o {}.onnx --new-head --epochs 1 --backend reference".format
    first, second = (CliRunner().invoke(main, train(*each)).stderr for each in (("bare", "once"), ("once", "twice")))
    assert "The encoder gets a head, for '0', '1'." in first
    assert "its old classes are gone" in second
