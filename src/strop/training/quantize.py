"""`quantize`: an int8 file from a float one, and a report of what that changed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.data import Arrays, Loader, NumpyFile
from strop.data.settings import Setting
from strop.data.shapes import Dims
from strop.errors import StropError, UnsupportedError, within
from strop.formats.common.arrays import as_numbers
from strop.formats.quantizing import FEWEST_ELEMENTS, Plan, Quantizer, plan_integers
from strop.graph.types import FLOAT64, Array
from strop.runtime.model import Model, load
from strop.runtime.tensors import in_order
from strop.system.destinations import require_destination
from strop.system.settings import require_count
from strop.training.calibration import calibrate
from strop.training.intake import open_loader, open_producer
from strop.training.trainer import Trainer

SAMPLES = 512


def quantize(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    data: Any = None,
    *,
    weights_only: bool = False,
    validation: Any = None,
    samples: int = SAMPLES,
    preprocessing: Setting = None,
    **loading: Any,
) -> dict[str, Any]:
    """Write the float ONNX, TFLite or circle file `source` with int8 weights. Its inputs and outputs stay as they are.

    With `data` (an input array, or anything that a `Trainer` takes) the layers compute in integers too, on ranges
    measured on up to `samples` of it, unless `weights_only` is set. The two files are compared on `validation`, or
    else on `data`. `preprocessing` is for pictures, sounds or text, and `loading` holds keywords for `load`. Returns
    plain data, ready for JSON.
    """
    source, destination = Path(source), Path(destination)
    require_count("samples", samples)
    before = load(source, **loading)
    if before.network.file.quantization:
        raise StropError(f"{source} is quantised already.", remedy="Start from the float model.")
    if destination.suffix.lower() != source.suffix.lower():
        raise StropError(f"{destination} must end as {source} does.", remedy="Use `strop convert` to change formats.")
    files = [Path(each) for each in (source, data, validation) if isinstance(each, str | os.PathLike)]
    require_destination(destination, sparing=files)
    calibration, judge = (
        None if each is None else _Samples.of(before, each, samples, preprocessing) for each in (data, validation)
    )
    judge = judge or calibration
    scores = judge.scores(before) if judge else {}

    with within(f"Cannot quantise {source}"):
        quantizer, plan = _quantizer(source), Plan()
        if calibration and not weights_only:
            ranges = calibrate(quantizer, calibration.calls(before), before.network.backend)
            plan = plan_integers(quantizer.operations, ranges, quantizer.activations)
        count = quantizer.rewrite(plan)
        if not count:
            raise UnsupportedError(f"None of its layers has {FEWEST_ELEMENTS} or more stored float32 weights.")
    quantizer.save(destination, before.network.file.preprocessing)

    after = load(destination, **loading)
    report = {
        "output": str(destination),
        "mode": "calibrated" if plan.operations else "weights",
        "weights": count,
        "integer_layers": sum(each.weights is not None for each in plan.operations),
        "before": {"bytes": _size(source, before), **scores},
        "after": {"bytes": _size(destination, after), **(judge.scores(after) if judge else {})},
    }
    return report | {"error": _relative_error(before, after, judge.calls(before)) if judge else None}


def _quantizer(path: Path) -> Quantizer:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from strop.formats.onnx.quantizer import OnnxQuantizer

        return OnnxQuantizer(path)
    if suffix in (".tflite", ".lite", ".circle"):
        from strop.formats.tflite.quantizer import TfliteQuantizer

        return TfliteQuantizer(path)
    raise UnsupportedError("It is not a single ONNX, TFLite or circle file.")


def _size(path: Path, model: Model) -> int:
    return sum(each.stat().st_size for each in (path, *model.network.file.data_files))


@dataclass
class _Samples:
    """Data, cut into calls that the file takes as it stands. They are drawn at random: data is often sorted."""

    labelled: Loader | None  # all of it, if it has targets
    loader: Loader
    most: int

    @staticmethod
    def of(model: Model, data: Any, most: int, preprocessing: Setting) -> _Samples:
        names = model.inputs.names
        dims: Dims
        if isinstance(data, Loader):
            producer, dims = data.producer, data.input_dims
        elif isinstance(data, np.ndarray | Mapping):  # inputs alone
            producer, dims = Arrays(data), None
        else:
            producer, dims = open_producer(model, data, preprocessing, remember=preprocessing is not None)
        declared = next((each.shape[0] for each in model.inputs if len(each.shape) > 1), None)
        # Arrays are in the model's layout, which may be time-major.
        if isinstance(producer, Arrays | NumpyFile) and not isinstance(data, Loader):
            x, y = producer.pair(dims, None) if isinstance(producer, NumpyFile) else (producer.x, producer.y)
            arrays = tuple(map(as_numbers, in_order(x, names, "inputs"), names))
            found = model.network.sample_axes([each.shape for each in arrays])
            has_targets = y is not None and len(y) > 0
            loader, declared = Loader(Arrays(arrays, input_axes=found.axes), dict.fromkeys(names)), found.declared
        else:
            loader = data if isinstance(data, Loader) else Loader(producer, dims)
            with closing(loader.batches()) as batches:
                has_targets = bool(next(batches).targets)
        size = declared or 1
        if (loader.count or size) < size:
            raise StropError(f"The model takes {size} samples at a time, but the data has {loader.count}.")
        # Pictures that were gathered only for calibration lie in folders that are not the model's classes.
        widths = [n for n in model.outputs[0].shape[1:] if n != 1] or [2]
        if producer.classes and len(producer.classes) not in widths:
            has_targets = False
        labelled = open_loader(model, data, model.outputs.names[:1], preprocessing) if has_targets else None
        samples = _Samples(labelled, replace(loader, batch_size=size, shuffle=True, augment=None), most)
        for first in itertools.islice(samples.calls(model), 1):
            model.network.run(first)  # data that does not fit is refused in the model's own words
        return samples

    def calls(self, model: Model) -> Iterator[list[Array]]:
        size = self.loader.batch_size
        with closing(self.loader.batches()) as batches:
            for batch in itertools.islice(batches, max(1, self.most // size)):
                arrays = model.inputs.conform(batch.inputs)
                for name, array in zip(model.inputs.names, arrays, strict=True):
                    if array.dtype.kind == "f" and np.isnan(array).any():
                        raise StropError(f"Sample {batch.rows[0]} has NaN in input {name!r}.")
                if len(batch.rows) == size:
                    yield arrays

    def scores(self, model: Model) -> dict[str, float]:
        return {} if self.labelled is None else Trainer(model).evaluate(self.labelled, Loader.batch_size)


def _relative_error(before: Model, after: Model, calls: Iterable[list[Array]]) -> float | None:
    """The norm of the change in a float output over that output's norm, for the one that changed most."""
    sums = np.zeros((len(before.outputs), 2))
    for arrays in calls:
        for total, old, new in zip(sums, before.network.run(arrays), after.network.run(arrays), strict=True):
            if isinstance(old, np.ndarray) and old.dtype.kind == "f" and old.shape == new.shape:
                finite = np.isfinite(old)
                old, new = old[finite].astype(FLOAT64), new[finite].astype(FLOAT64)
                total += np.square(new - old).sum(), np.square(old).sum()
    errors = [float(np.sqrt(change / size)) for change, size in sums if size and np.isfinite(change)]
    return max(errors, default=None)
