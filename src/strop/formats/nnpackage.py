"""Samsung's nnpackage: a folder or zip with a manifest and one or more models, which may be wired together."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from strop.errors import StropError, UnsupportedError, within
from strop.formats.limits import FILE_BYTES, require_file_size
from strop.formats.quantized import Quantization
from strop.formats.tflite import TfliteFile
from strop.formats.tflite.archive import ZIP_ERRORS
from strop.formats.tflite.executed import Executed
from strop.graph.core import Input, Value
from strop.graph.types import TensorType
from strop.system.files import atomic_write

MANIFEST = "metadata/MANIFEST"
MOST_MODELS = 256


class End(NamedTuple):
    """An input or output of one of the models."""

    model: int
    position: int


class Package(Executed):
    """With several models, each weight's name starts with its model's number, as in `1/dense/kernel`."""

    def __init__(self, path: Path, signature: str | None = None) -> None:
        self.signature = signature
        self.path = path
        with within(str(path)):
            self._root, self._files = _read_folder(path) if path.is_dir() else _read_zip(path)
            manifest = _parse_manifest(self._files[self._root + MANIFEST])
            self.backend_settings = _read_settings(manifest, self._root, self._files)
            wired = "pkg-inputs" in manifest or bool(manifest.get("model-connect"))
            self._names = [self._root + name for name in _model_names(manifest)][: None if wired else 1]
            if missing := [name for name in self._names if name not in self._files]:
                raise StropError(f"Its manifest names {missing[0]!r}, which is not in the package.")
            if len(set(self._names)) < len(self._names):
                raise UnsupportedError("Its manifest lists a model twice.", remedy="Give each use its own copy.")
        self._models = [
            TfliteFile(path / name, signature, self._files.pop(name), f"{at}/" * (len(self._names) > 1))
            for at, name in enumerate(self._names)
        ]
        with within(f"{path}: its manifest"):
            self._wire(manifest)
        self._gather()

    def _wire(self, manifest: Mapping[str, Any]) -> None:
        def ends(texts: Any, side: str) -> list[End]:
            if texts is None:
                return [End(0, at) for at in range(len(getattr(self._models[0], side)))]
            return [self._end(each, side) for each in (texts if isinstance(texts, list) else [texts])]

        self._entries, self._exits = (ends(manifest.get(f"pkg-{side}"), side) for side in ("inputs", "outputs"))
        edges = manifest.get("model-connect") or []
        if not isinstance(edges, list) or not all(isinstance(each, dict) for each in edges):
            raise StropError("'model-connect' must be a list of objects with 'from' and 'to'.")
        pairs = [(to, self._end(e.get("from"), "outputs")) for e in edges for to in ends(e.get("to", ""), "inputs")]
        self._sources = dict(pairs)
        fed = [*self._entries, *(to for to, _ in pairs)]
        for end in (End(at, n) for at, each in enumerate(self._models) for n in range(len(each.inputs))):
            if (count := fed.count(end)) != 1:
                raise StropError(f"The input {end.model}:0:{end.position} has {count} sources, but needs one.")
        before = {at: {s.model for to, s in pairs if to.model == at} for at in range(len(self._models))}
        try:
            self._order = list(TopologicalSorter(before).static_order())
        except CycleError as error:
            raise StropError(f"The models {error.args[1]} feed each other in a circle.") from error

    def _end(self, text: Any, side: str) -> End:
        try:
            model, subgraph, position = map(int, text.split(":"))
            if min(model, position) >= 0 and not subgraph and getattr(self._models[model], side)[position]:
                return End(model, position)
        except (AttributeError, IndexError, ValueError):
            pass
        raise StropError(f"{text!r} is not one of the models' {side}.", remedy="Write model:0:position, as in '1:0:0'.")

    def _gather(self) -> None:
        """What the models offer, as one."""
        models, several = self._models, len(self._models) > 1
        self.inputs = [models[end.model].inputs[end.position] for end in self._entries]
        self.outputs = [models[end.model].outputs[end.position] for end in self._exits]
        self.weights = {name: weight for each in models for name, weight in each.weights.items()}
        self.halves = {weight: half for each in models for weight, half in each.halves.items()}
        self.memories = {f"{at}/{name}": x for at, each in enumerate(models) for name, x in each.memories.items()}
        self.labels = next((labels for end in self._exits if (labels := models[end.model].labels)), None)
        self.preprocessing = models[self._exits[0].model].preprocessing
        found = {at: models[end.model].normalization.get(end.position) for at, end in enumerate(self._entries)}
        self.normalization = {at: each for at, each in found.items() if each}
        if not several:
            self.training, self.signatures, self.aliases = models[0].training, models[0].signatures, models[0].aliases
        parts = [each.quantization or Quantization() for each in models]
        if any(each.quantization for each in models):
            self.quantization = whole = Quantization.joined(parts)
            whole.inputs = {at: g for at, e in enumerate(self._entries) if (g := parts[e.model].inputs.get(e.position))}
            whole.outputs = {at: g for at, e in enumerate(self._exits) if (g := parts[e.model].outputs.get(e.position))}

    def _flow(
        self, inputs: Sequence[Value], state: Mapping[str, Value], real: bool
    ) -> tuple[dict[End, Value], dict[End, Value], Mapping[str, Value]]:
        """Every model's inputs and outputs, and the new state."""
        given, results, state = dict(zip(self._entries, inputs, strict=True)), dict[End, Value](), dict(state)
        for at in self._order:
            model = self._models[at]
            ends = [End(at, position) for position in range(len(model.inputs))]
            given |= {end: self._carried(results, end, real) for end in ends if end in self._sources}
            own = {name: state[f"{at}/{name}"] for name in model.memories}
            with within(self._names[at]):
                outputs, own_state = model.execute([given[end] for end in ends], own, real)
            results |= {End(at, position): y for position, y in enumerate(outputs)}
            state |= {f"{at}/{name}": x for name, x in own_state.items()}
        return given, results, state

    def _carried(self, results: Mapping[End, Value], end: End, real: bool) -> Value:
        """A wire between a quantised model and a float one, or another scale, keeps the real values."""
        source = self._sources[end]
        sender, receiver = (self._models[each.model].quantization or Quantization() for each in (source, end))
        x, before, after = results[source], sender.outputs.get(source.position), receiver.inputs.get(end.position)
        x = before.dequantize(x) if before and not real else x
        if after is None or x.dtype.kind != "f":
            return x
        return after.snap(x) if real else after.quantize(x)

    def execute(
        self, inputs: Sequence[Value], state: Mapping[str, Value], real: bool
    ) -> tuple[Sequence[Value], Mapping[str, Value]]:
        _, results, state = self._flow(inputs, state, real)
        return [results[end] for end in self._exits], state

    def node_labels(self) -> list[str]:
        return [label for each in self._models for label in each.node_labels()]

    def host_calls(self) -> list[str]:
        return [label for each in self._models for label in each.host_calls()]

    def replace_head(
        self, classes: int, labels: list[str] | None, types: Sequence[TensorType], keep: bool = False
    ) -> None:
        """The head is that of the model which gives the first output."""
        at = self._exits[0].model
        if any(source.model == at for source in self._sources.values()):
            raise StropError(f"Cannot replace the head of {self.path}: {self._names[at]} feeds another model.")
        self._settle()
        state = {name: each.start(real=False) for name, each in self.memories.items()}
        given = self._flow([Input(each)() for each in types], state, real=False)[0]
        own = [given[end].type for end in sorted(given) if end.model == at]
        self._models[at].replace_head(classes, labels, own, keep)
        self._gather()

    def save(self, path: Path) -> None:
        """A name with no suffix, or an existing folder, gets a folder. A lone model may also be saved by itself."""
        self._settle()
        last = self._models[self._exits[0].model]
        last.preprocessing = self.preprocessing
        if not any(each.labels == self.labels for each in self._models):
            last.labels = self.labels
        if len(self._models) == 1 and path.suffix.lower() == self._models[0].container.suffix:
            return self._models[0].save(path)
        as_zip = path.suffix.lower() == ".zip" or (self.path.is_file() and path.suffix == self.path.suffix)
        if not (as_zip or path.is_dir() or path.suffix in ("", self.path.suffix)):
            raise UnsupportedError(f"Cannot save {self.path} as {path}.", remedy="Name a folder or a .zip file.")
        files = {name: _bytes_of(model) for name, model in zip(self._names, self._models, strict=True)} | self._files
        if as_zip:
            with atomic_write(path) as file, zipfile.ZipFile(file, "w") as zipped:
                for name, data in files.items():
                    zipped.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            return None
        return _write_folder(
            path, {n.removeprefix(self._root): x for n, x in files.items() if n.startswith(self._root)}
        )


def _bytes_of(model: TfliteFile) -> bytes:
    file = io.BytesIO()
    model.write(file)
    return file.getvalue()


def _write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StropError(f"Cannot write {folder / name}: {error.strerror or error}.") from error
        with atomic_write(folder / name) as file:
            file.write(data)


def _parse_manifest(raw: bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise StropError(f"Its {MANIFEST} is not JSON: {error}.") from error
    if not isinstance(manifest, dict):
        raise StropError(f"Its {MANIFEST} is not a JSON object.")
    return manifest


def _read_settings(manifest: Mapping[str, Any], root: str, files: Mapping[str, bytes]) -> dict[str, str]:
    """The KEY=value lines of the files under "configs"."""
    names, settings = manifest.get("configs") or [], {}
    for name in names if isinstance(names, list) else [names]:
        path = _inside(f"metadata/{name}")
        if root + path not in files:
            raise StropError(f"Its manifest names {path!r}, which is not in the package.")
        raw = files[root + path]
        for number, line in enumerate(raw.decode(json.detect_encoding(raw), "replace").splitlines(), 1):
            key, equals, value = line.partition("#")[0].partition("=")
            if key.strip() and not equals:
                raise StropError(f"Line {number} of {path} is {line.strip()[:80]!r}.", remedy="Write KEY=value.")
            if key.strip():
                settings[key.strip().upper()] = value.strip().strip("\"'")
    return settings


def _model_names(manifest: Mapping[str, Any]) -> list[str]:
    names = manifest.get("models")
    if not isinstance(names, list) or not 0 < len(names) <= MOST_MODELS or not all(isinstance(n, str) for n in names):
        raise StropError(f"Its {MANIFEST} must list from 1 to {MOST_MODELS} file names under 'models'.")
    return [_inside(name) for name in names]


def _inside(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise StropError(f"The name {name!r} leads outside the package.")
    return str(path)


def _read_folder(folder: Path) -> tuple[str, dict[str, bytes]]:
    """Only what belongs to the package is read: the folder may hold much else."""

    def read(name: str) -> bytes:
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise StropError(f"{name!r} is a link that leads outside the package.")
        try:
            require_file_size(path)
            return path.read_bytes()
        except OSError as error:
            raise StropError(f"Cannot read {name!r}: {error.strerror or error}.") from error

    if not (folder / MANIFEST).is_file():
        raise StropError(
            f"It is a folder with no {MANIFEST}, so not an nnpackage.", remedy="Name the model file in it."
        )
    others = (
        str(path.relative_to(folder)) for part in ("metadata", "custom_op") for path in (folder / part).rglob("*")
    )
    names = [*_model_names(_parse_manifest(read(MANIFEST))), *sorted(others)]
    return "", {name: read(name) for name in names if (folder / name).is_file()}


def _read_zip(path: Path) -> tuple[str, dict[str, bytes]]:
    """The folder in the zip that holds the package, and every file."""
    try:
        with zipfile.ZipFile(path) as zipped:
            entries = [each for each in zipped.infolist() if not each.is_dir()]
            if sum(each.file_size for each in entries) > FILE_BYTES:
                raise StropError(f"It would unpack to more than {FILE_BYTES:,} bytes, which is the limit.")
            files = {_inside(each.filename): zipped.open(each).read(each.file_size) for each in entries}
    except ZIP_ERRORS as error:
        raise StropError(f"It is not a zip, or is damaged ({error}).", remedy="Copy or export it again.") from error
    roots = [name.removesuffix(MANIFEST) for name in files if f"/{name}".endswith(f"/{MANIFEST}")]
    if len(roots) != 1:
        raise StropError(f"It holds {len(roots)} files called {MANIFEST}, but an nnpackage has one.")
    return roots[0], files
