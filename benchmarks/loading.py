"""Reading a folder of JPEGs, with no training: `python -m benchmarks.loading [COUNT]`.

Each reader runs in a process of its own, and is timed without its imports. Strop also reads ten times the data.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, BATCH, EPOCHS = 96, 32, 3


def write_photos(folder: Path, count: int) -> None:
    """640 by 480, smooth with some grain. There are 50 pictures; the other files are links to them."""
    random = np.random.default_rng(0)
    paths = [folder / str(at % 10) / f"{at}.jpg" for at in range(count)]
    for at, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if at >= 50:
            os.link(paths[at % 50], path)
            continue
        smooth = Image.fromarray(random.integers(0, 240, (24, 32, 3), np.uint8)).resize((640, 480))
        Image.fromarray(np.asarray(smooth) + random.integers(0, 16, (480, 640, 1), np.uint8) // 2).save(
            path, quality=85
        )


def strop_epochs(folder: Path):
    from strop.data import ClassFolders, ImagePreprocessing, Loader

    producer = ClassFolders(folder, ImagePreprocessing(SIDE, SIDE, std=(255,)))
    return Loader(producer, batch_size=BATCH, shuffle=True).batches


def torch_epochs(folder: Path):
    import torch

    class Photos(torch.utils.data.Dataset):
        paths = sorted(folder.glob("*/*.jpg"))

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            image = Image.open(self.paths[index]).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, int(self.paths[index].parent.name)

    loader = torch.utils.data.DataLoader(Photos(), BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    return lambda epoch: loader


def measure(reader: str, folder: Path) -> None:
    from strop.system.usage import peak_memory

    batches, seconds = {"strop": strop_epochs, "torch": torch_epochs}[reader](folder), []
    for epoch in range(EPOCHS):
        start = time.perf_counter()
        count = sum(len(batch[-1]) for batch in batches(epoch))
        seconds.append(f"{time.perf_counter() - start:.2f}")
    print(f"{reader}, {count} files: epochs of {', '.join(seconds)} s; main process's peak {peak_memory() >> 20} MB")


def main(count: int) -> None:
    for reader, files in (("torch", count), ("strop", count), ("strop", 10 * count)):
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), files)
            subprocess.run([sys.executable, "-m", "benchmarks.loading", reader, folder], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(sys.argv[1], Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 2000)
