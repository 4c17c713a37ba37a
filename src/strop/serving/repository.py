"""The files and folders that a server was given, kept in step with its registry."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from strop.errors import StropError
from strop.serving.errors import ServingError, Status, explain, log
from strop.serving.registry import Registry
from strop.serving.served import ServedModel

POLL_SECONDS = 0.25
_UPLOADABLE = (".onnx", ".tflite", ".circle", ".fb")  # the formats that cannot name a file outside their own folder
_SUFFIXES = (*_UPLOADABLE, ".lite", ".ini", ".nnpkg", ".nnpackage")

Stamp: TypeAlias = frozenset[tuple[Path, int, int, int]]


class Repository:
    """Names are only ever looked up in a listing, never joined to a path, so none can reach outside."""

    def __init__(self, registry: Registry, places: Iterable[Path]) -> None:
        self._registry, self._places = registry, [each.absolute() for each in places]
        self._lock = threading.Lock()
        self._loaded: dict[str, Stamp] = {}  # as each name's files were when they were last tried
        self._seen: dict[str, Stamp] = {}  # and at the last look
        self._data_files: dict[str, set[Path]] = {}
        self.problems: dict[str, str] = {}

    def listing(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for place in self._places:
            with suppress(OSError):  # it may be being swapped
                inside = place.is_dir() and not _is_package(place)
                for path in filter(_is_model, sorted(place.iterdir())) if inside else filter(Path.exists, [place]):
                    if path not in found.setdefault(path.stem, []):
                        found[path.stem].append(path)
        return found

    def load_all(self) -> None:
        """Names that are numbers come first, so that each gets that number as its graph id."""
        if missing := [each for each in self._places if not each.exists()]:
            raise StropError(f"There is no file or folder {missing[0]}.")
        listing = self.listing()
        if self._places and not listing:
            remedy = "Put each directly in it as NAME.onnx or NAME.tflite; Triton's NAME/1/model.onnx is not read."
            log.warning("There are no models in %s yet. %s", self._places[0], remedy)
        for name in sorted(listing, key=lambda name: not name.isdecimal()):
            self.load(name)

    def load(self, name: str) -> None:
        with self._lock:
            paths = self.listing().get(name)
            if not paths:
                raise ServingError(f"The server has no file for a model {name!r}.", Status.NOT_FOUND)
            before = self._loaded[name] = self._stamp(name, paths)
            try:
                if len(paths) > 1:
                    raise StropError(f"{paths[0]} and {paths[1]} would both be called {name!r}.", remedy="Rename one.")
                version = self._registry.replace(name, paths[0])
            except Exception as error:
                self.problems[name] = explain(error)[1]
                raise
            self.problems.pop(name, None)
            if isinstance(served := self._registry.get(name), ServedModel):
                self._data_files[name] = set(served.file.data_files)  # which are known only now
            known = {entry[0] for entry in before}
            self._loaded[name] = before | {entry for entry in self._stamp(name, paths) if entry[0] not in known}
            log.info("Serving version %s of %s from %s.", version, name, paths[0])

    def upload(self, name: str, files: Mapping[str, bytes]) -> None:
        """Serve a model from the contents of its files, by their names. Nothing of it stays on disk."""
        names = {Path(each).name: contents for each, contents in files.items()}
        models = [each for each in names if Path(each).suffix.lower() in _UPLOADABLE]
        if len(models) != 1 or not all(each.isprintable() and each.strip(".") and len(each) < 200 for each in names):
            raise StropError(f"Send one model file ({', '.join(_UPLOADABLE)}) and its data files, not {list(files)}.")
        with tempfile.TemporaryDirectory(prefix="strop-") as folder:
            for each, contents in names.items():
                Path(folder, each).write_bytes(contents)
            self._registry.replace(name, Path(folder, models[0]))

    def watch(self, stopping: threading.Event) -> None:
        due = time.monotonic() + POLL_SECONDS
        while not stopping.wait(due - time.monotonic()):  # the time that a load takes counts towards the next look
            due = time.monotonic() + POLL_SECONDS
            self.refresh()

    def refresh(self) -> None:
        """Act on each change that is complete. A file that is still being copied keeps changing."""
        listing = self.listing()
        stamps = {name: self._stamp(name, listing.get(name, [])) for name in {*listing, *self._loaded}}
        for name, stamp in stamps.items():
            if stamp == self._loaded.get(name) or not (stamp == self._seen.get(name) or self._settled(name, stamp)):
                continue
            if name in listing:
                try:
                    self.load(name)
                except Exception as error:
                    log.warning("%s was not loaded, and any version before it goes on serving: %s", name, error)
            else:
                self._registry.forget(name)
                for table in (self._loaded, self._data_files, self.problems):
                    table.pop(name, None)
                log.info("The file of %s is gone, so it is no longer served.", name)
        self._seen = stamps

    def _settled(self, name: str, stamp: Stamp) -> bool:
        """Whether the same files as before have new contents, which have stood for as long as two looks would show.

        If looks are further apart than replacements, as on a busy machine, no two of them ever agree.
        """
        paths = {entry[0] for entry in stamp}
        if not paths or paths != {entry[0] for entry in self._loaded.get(name, ())}:
            return False
        return time.time_ns() - max(entry[3] for entry in stamp) > POLL_SECONDS * 1e9

    def _stamp(self, name: str, paths: Iterable[Path]) -> Stamp:
        stamp = set()
        for path in (*paths, *self._data_files.get(name, ())):
            with suppress(OSError):
                for each in sorted(path.rglob("*")) if path.is_dir() else [path]:
                    status = each.stat()
                    stamp.add((each, status.st_ino, status.st_size, status.st_mtime_ns))
        return frozenset(stamp)


def _is_package(folder: Path) -> bool:
    return (folder / "metadata" / "MANIFEST").is_file()


def _is_model(path: Path) -> bool:
    return not path.name.startswith(".") and (_is_package(path) if path.is_dir() else path.suffix.lower() in _SUFFIXES)
