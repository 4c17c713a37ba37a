"""CSV files as spreadsheets save them, with numbers or text."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from strop import StropError
from strop.data import Csv, Loader, open_data, preprocessing_from_json
from strop.formats.base import TensorInfo


@pytest.fixture
def write(tmp_path):
    def written(content):
        (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "a.csv"

    return written


def contents(producer, dims=None):
    (batch,) = Loader(producer, dims)
    return [each.tolist() for each in (*batch.inputs, *batch.targets)]


def inputs(**shapes):
    return [TensorInfo(name, np.dtype(np.float32), (None, *shape)) for name, shape in shapes.items()]


@pytest.mark.parametrize(
    "content",
    [
        "x,y,label\n1.5,-2,walk\n1234.25,0.5,run\n0,1,walk",
        "\ufeffx,y,label\r\n1.5,-2,walk\r\n1234.25,0.5,run\r\n0,1,walk\r\n,,\r\n",
        "1.5,-2,walk\n1234.25,0.5,run\n0,1,walk\n",
        "1,5;-2;walk\n1.234,25;0,5;run\n0;1;walk\n",
        "sep=;\nx;y;label\n1,5;-2;walk\n1\xa0234,25;0,5;run\n0;1;walk\n",
        'x,y,label\n"1,5",-2,walk\n"1234,25","0,5",run\n0,1,walk\n',
        'x,y,label\n1.5,\u22122,walk\n"1,234.25",50%,run\nFALSE,TRUE,walk \n',
        "Trial 3,,,\nExported,2024,,\n\nx,y,label,\n1.5,-2,walk,\n\n1.23425E+03,.5,run,\n0,1,walk,\n",
        "activity\tx\ty\nwalk\t1.5\t-2\nrun\t1234.25\t0.5\nwalk\t0\t1\n",
        ",x,y,label\n0,1.5,-2,walk\n1,1234.25,0.5,run\n2,0,1,walk\n",
        "0,1,2\n1.5,-2,walk\n1234.25,0.5,run\n0,1,walk\n",
        "400,410,class\n1.5,-2,walk\n1234.25,0.5,run\n400,410,class\n0,1,walk\n",
        "  1.5  -2 walk\n1234.25 0.5 run\n0 1 walk\n",
    ],
)
def test_one_table_saved_in_many_ways(write, content):
    table = Csv(write(content))
    assert contents(table) == [[[1.5, -2], [1234.25, 0.5], [0, 1]], [1, 0, 1]]
    assert table.classes == ["run", "walk"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("x,label\n", "no samples"),
        ("x,y,label\n1,2,a\n1,,b\n", "Line 3, column 'y': the cell is empty"),
        ("1,,0\n1,2,1\n3,4,0\n", "Line 1, column '2': the cell is empty"),
        ("x,y,label\n1,2,a\n1,2,a\n1,NaN,b\n", "Line 4, column 'y': 'NaN' is not a number"),
        ("x,y,label\n1,2,a\n1,2,3,b\n1,2,a\n", "Line 3 has 4 cells"),
        ("x,label\n1,0\n1,1\n1,l\n", "Line 4, column 'label': 'l' is not like the other labels"),
        ("x,label\n1,a\n1,#N/A\n", "Line 3.*not like the other labels"),
        ("x,label\n1,walk\n1,Walk\n", "Line 3.*'Walk' may or may not be 'walk'"),
        ("NaN,a\n1,a\n2,b\n", "Line 1, column '1': 'NaN'"),
        ("x;label\n1,234;a\n5;b\n", "'1,234' on line 2 could have a decimal mark"),
        ("x;label\n1,5;a\n2.5;b\n", "Line 3.*decimal mark"),
        ('x,label\n1,a\n2,"b\n3,a\n', "Line 3.*quote"),
        ("x,label\n1,é\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_what_is_damaged_or_ambiguous_is_named(write, content, message):
    with pytest.raises(StropError, match=rf"a\.csv: .*{message}"):
        Csv(write(content))


def test_options(write):
    path = write("t;a;b;c\n9:00;1,234;2;0,5\n".encode("utf-16"))
    table = Csv(path, columns=["b", 1], label="C", decimal=",", encoding="utf-16")
    assert contents(table) == [[[2, pytest.approx(1.234)]], [0.5]]
    assert table.name(0) == f"line 2 of {path}"


def test_labels_that_are_numbers(write):
    path = write("x,label\n1,5\n2,3\n")
    assert contents(Csv(path, labels=["cat", "dog"]))[1] == [5, 3]
    assert contents(Csv(path, labels=["3", "5"]))[1] == [1, 0]


def test_columns_are_found_again_by_name(write):
    declared = open_data(write("a,b,label\n1,2,cat\n"), inputs(x=(2,))).description
    data = open_data(write("label,B,note,a\nCat,2,good,1\n"), inputs(x=(2,)), ["dog", "cat"], declared=declared)
    assert contents(data.producer) == [[[1, 2]], [1]]
    with pytest.raises(StropError, match="no columns called 'b'"):
        open_data(write("a,c,label\n1,2,cat\n"), inputs(x=(2,)), declared=declared)


def test_columns_are_shared_out_among_inputs(write):
    path = write("a,b,c,d,e\n1,2,3,4,5\n")
    assert contents(Csv(path, label=["d", "e"]), [(1, 2), (1,)]) == [[[[1, 2]]], [[3]], [[4, 5]]]
    with pytest.raises(StropError, match="The input columns are a, b, c, d"):
        open_data(path, inputs(x=(3,)))


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_a_recording_is_cut_into_windows(write, shape):
    path = write("x,y,label\n" + "".join(f"{at},{-at},{'ab'[at > 3]}\n" for at in range(7)))
    data = open_data(path, inputs(x=shape))
    x, y = contents(data.producer, data.input_dims)
    assert np.take(x, 0, 1 + shape.index(2)).tolist() == [[0, 1, 2], [1, 2, 3], [4, 5, 6]]
    assert (y, data.found) == ([0, 0, 1], {"a": 2, "b": 1})


@pytest.mark.parametrize("seed", range(8))
def test_no_row_of_a_recording_is_on_both_sides_of_a_split(write, seed):
    path = write("x,label\n" + "".join(f"{at},{'ab'[at // 11 % 2]}\n" for at in range(44)))
    parts = Loader(Csv(path, window=4), seed=seed).split(0.25)
    trained, held = ({x for batch in each for x in batch.inputs[0].ravel().tolist()} for each in parts)
    assert sorted([*trained, *held]) == list(range(44))
    assert {int(x) // 11 % 2 for x in held} == {0, 1}


@pytest.fixture
def tokenizer(tmp_path):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    words = ["[UNK]", "[PAD]", "good", "bad", "film", ","]
    model = {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: at for at, word in enumerate(words)}}
    description = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    return tmp_path / "tokenizer.json"


def test_text(write, tokenizer):
    path = write('id,review,stars\n1,"good,\ngood film",yes\n2,bad é,no\n3,film,no\n')
    data = open_data(path, inputs(attention_mask=(3,), input_ids=(3,)), preprocessing=tokenizer)
    mask, ids, y = contents(data.producer, data.input_dims)
    assert (ids, mask, y) == ([[2, 5, 2], [3, 0, 1], [4, 1, 1]], [[1, 1, 1], [1, 1, 0], [1, 0, 0]], [1, 0, 0])
    stored = preprocessing_from_json(data.producer.preprocessing.to_json())
    assert stored.finish(stored.encode(["film"]))[1].tolist() == [[4, 1, 1]]


def test_text_with_no_label_predicts_its_next_tokens(write, tokenizer):
    data = open_data(write("text\ngood bad film\n"), inputs(ids=(4,)), preprocessing=tokenizer)
    assert contents(data.producer) == [[[2, 3, 4, 1]], [[3, 4, -100, -100]]]


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).resolve().parents[2] / "docs/data.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["photos"].found == {"cat": 5, "dog": 5}
