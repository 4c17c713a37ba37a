"""What a PyTorch user writes in place of `strop train`.

python -m benchmarks.folder_pytorch MODULE.pt FOLDER SIDE EPOCHS all|head OUTPUT
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Pictures(Dataset):
    """As torchvision's ImageFolder with Resize and ToTensor."""

    def __init__(self, folder: Path, side: int) -> None:
        self.classes, self.side = sorted(folder.iterdir()), side
        self.files = [(file, at) for at, each in enumerate(self.classes) for file in sorted(each.iterdir())]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, label = self.files[index]
        picture = Image.open(file).convert("RGB").resize((self.side, self.side), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255, label


def main(module: str, folder: str, side: str, epochs: str, train: str, output: str) -> None:
    torch.set_flush_denormal(True)
    data = Pictures(Path(folder), int(side))
    training, held_back = (
        DataLoader(part, 32, shuffle=not at, num_workers=torch.get_num_threads(), persistent_workers=True)
        for at, part in enumerate(random_split(data, [0.9, 0.1]))
    )
    model = torch.load(module, weights_only=False).requires_grad_(train == "all")  # Written by `benchmarks.export`.
    name, head = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)][-1]
    model.set_submodule(name, nn.Linear(head.in_features, len(data.classes)))
    model = model.to(memory_format=torch.channels_last)
    optimizer, best = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], fused=True), -1
    for _ in range(int(epochs)):
        for x, y in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y).backward()
            optimizer.step()
        with torch.inference_mode():
            hits = sum(
                (model(x.contiguous(memory_format=torch.channels_last)).argmax(1) == y).sum() for x, y in held_back
            )
        if hits > best:
            best = hits
            torch.save(model.state_dict(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
