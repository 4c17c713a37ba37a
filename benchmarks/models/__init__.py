"""The workloads as PyTorch modules, in deployed form: BatchNorm is already folded, so convolutions have biases."""

from torch import nn

from benchmarks.models import breadth, core, unseen
from benchmarks.workloads import Workload


def build(workload: Workload) -> nn.Module:
    builder = getattr({"core": core, "breadth": breadth, "unseen": unseen}[workload.suite], workload.name)
    return builder(workload.classes)
