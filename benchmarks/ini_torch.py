"""An INI model as a PyTorch module with the same weights, for the layer types that the benchmark's networks use."""

import torch
from torch import nn

from strop.formats.nntrainer import IniFile
from strop.layers.registry import LayerSpec

# A final softmax is left out, because PyTorch's loss takes logits.
ACTIVATIONS = {"none": nn.Identity, "softmax": nn.Identity, "sigmoid": nn.Sigmoid, "relu": lambda: nn.ReLU(True)}


class Network(nn.Module):
    def __init__(self, file: IniFile) -> None:
        super().__init__()
        wiring = file.assembly.wiring
        self.sources = [[wiring.order.index(port.layer) for port in wiring.sources[name]] for name in wiring.order]
        specs = [wiring.specs[name] for name in wiring.order]
        self.layers = nn.ModuleList(nn.Sequential(_module(x, file), ACTIVATIONS[x.common.activation]()) for x in specs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        results: list[torch.Tensor | None] = []
        for at, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            first, *others = [results[source] for source in sources] or [x]
            results.append(layer(sum(others, first)))
            for source in sources:  # as in a module written by hand, what nobody will read again is let go
                if not any(source in later for later in self.sources[at + 1 :]):
                    results[source] = None
        return results[-1]


def _module(spec: LayerSpec, file: IniFile) -> nn.Module:
    keys = spec.properties

    def weight(name: str) -> torch.Tensor:
        return torch.from_numpy(file.weights[f"{spec.name}:{name}"].read())

    match spec.type.name:
        case "input" | "addition":
            return nn.Identity()
        case "flatten":
            return nn.Flatten()
        case "pooling2d" if (keys["pooling"], keys["padding"]) == ("average", "valid"):
            return nn.AvgPool2d(keys["pool_size"], keys["stride"])
        case "fully_connected":
            module = nn.Linear(*weight("weight").shape[2:])
            state = {"weight": weight("weight")[0, 0].T, "bias": weight("bias").ravel()}
        case "batch_normalization":
            module = nn.BatchNorm2d(weight("gamma").numel(), keys["epsilon"], 1 - keys["momentum"])
            names = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
            state = {ours: weight(theirs).ravel() for ours, theirs in names.items()}
        case "conv2d":
            return _convolution(spec, file, weight("filter"), weight("bias").ravel())
        case other:
            raise NotImplementedError(other)
    module.load_state_dict(module.state_dict() | state)
    return module


def _convolution(spec: LayerSpec, file: IniFile, filters: torch.Tensor, bias: torch.Tensor) -> nn.Module:
    """Of square pictures. Only uneven padding needs a copy."""
    keys, (source,) = spec.properties, file.assembly.wiring.sources[spec.name]
    length = file.assembly.example.results[source.layer][0].shape[2]
    size, stride = keys["kernel_size"][0], keys["stride"][0]
    named = {"valid": 0, "same": max(0, (-(-length // stride) - 1) * stride + size - length)}
    total = named[keys["padding"]] if keys["padding"] in named else 2 * keys["padding"][0]
    module = nn.Conv2d(filters.shape[1], filters.shape[0], size, stride, total // 2)
    module.load_state_dict({"weight": filters, "bias": bias})
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), module) if total % 2 else module
