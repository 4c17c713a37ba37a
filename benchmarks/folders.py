"""Folders of JPEGs, made from Fashion-MNIST, for the checks that need a user's kind of data."""

from pathlib import Path

from PIL import Image

from benchmarks import fashion


def write_folder(folder: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """The usual size is that of a typical picture in ImageNet."""
    pictures, labels = fashion.read("train")
    for name in fashion.LABELS:
        (folder / name).mkdir(parents=True)
    for at, (picture, label) in enumerate(zip(pictures[:count, 0], labels, strict=False)):
        photo = Image.fromarray(picture).resize(size, Image.Resampling.BICUBIC).convert("RGB")
        photo.save(folder / fashion.LABELS[label] / f"{at}.jpg", quality=90)
    return folder
