"""Send a batch of independent samples through in pieces.

Small pieces keep activations in cache and memory flat; large ones read the weights less often. Threads either take
whole pieces, with no barrier between layers but a copy of the gradients each, or share every kernel of one piece.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from strop.graph import ops
from strop.graph.core import Graph, Value, Variable
from strop.graph.matmul import MatMul
from strop.graph.scan import Results, Scan, scan
from strop.graph.window import Conv, ConvTranspose, Pool
from strop.system.cpus import level2_cache

# From some samples, along axis 0, to results for each of them (`stacked`) and totals over them (`summed`).
PieceFunction = Callable[[Sequence[Value]], Results[Value]]

# The model below counts cycles. Its constants are rough; only the order of its answers matters.
_PRODUCTS_PER_CYCLE = 24
_LAST_CACHE = 24 << 20
_CALL, _BARRIER = 300, 2500
# What a byte held is worth in time: for the step, and for each sample once there are more bytes than the caches hold.
_PER_BYTE_HELD, _PER_BYTE_BEYOND = 0.15, 0.06
WHOLE_BYTES = 256 << 20  # the most activations in a piece, for a backend that wants whole batches


class Split(NamedTuple):
    piece: int  # samples
    parallel: bool  # whether threads take whole pieces


class Workload(NamedTuple):
    """One sample's demands."""

    products: float  # multiplications
    serial: float  # those of them in recurrent layers, whose steps are too small for threads to share
    kernels: int
    activations: float  # bytes written
    live: float  # the bytes of them held at once
    weights: int  # bytes read by products
    gradients: int  # bytes


def measure(forward: Graph, samples: int, trained: Collection[Variable] = ()) -> Workload:
    """The demands of running `forward`, a graph for `samples`, and of training these weights in it."""
    varying, learning = forward.downstream(forward.inputs), forward.downstream(each.value for each in trained)
    products = serial = kept = 0.0
    kernels, weights, sizes = 1, 0, [0.0]
    for node in forward.nodes:
        primitive, result = node.primitive, node.outputs[0]
        if result not in varying or not isinstance(primitive, MatMul | Conv | ConvTranspose | Pool | Scan):
            continue
        passes = 3 if result in learning else 1
        if isinstance(primitive, Scan):
            step = measure(primitive.body, samples)
            work, count, size = (primitive.length * n for n in (step.products, step.kernels, 3 * step.activations))
            serial += passes * work
        else:
            depth = 1 if isinstance(primitive, Pool) else _depth(primitive, node.inputs[1])
            work, count, size = result.size * depth / samples, 1, result.type.nbytes / samples
        products += passes * work
        kernels += int(passes * count)
        weights += sum(x.type.nbytes for x in node.inputs if x not in varying)
        kept += size * (result in learning)
        sizes.append(size)
    gradients = sum(each.value.type.nbytes for each in trained)
    return Workload(products, serial, kernels, sum(sizes) + kept, kept + 2 * max(sizes), weights, gradients)


def _depth(primitive: MatMul | Conv | ConvTranspose, right: Value) -> int:
    return right.shape[-2] if isinstance(primitive, MatMul) else math.prod(right.shape[:-1])


def ranked_splits(work: Workload, samples: int, threads: int, whole: bool = False) -> dict[Split, float]:
    """The sensible ways to split a batch, best first, and about how many bytes each holds."""
    sizes = {n for n in range(1, min(samples, 256) + 1) if samples % n == 0 or n & (n - 1) == 0}
    if whole:  # the largest that is not too large, and by preference one that leaves no rest
        fitting = [n for n in sizes if n == 1 or n * work.live <= WHOLE_BYTES]
        choices = [Split(n, False) for n in sorted(fitting, key=lambda n: -n / (4 if samples % n else 1))]
    else:
        choices = [Split(n, False) for n in sizes] + [Split(n, True) for n in sizes if 1 < threads <= samples // n]
        choices.sort(key=lambda split: (_cycles(work, split, samples, threads), split))
    return {split: _bytes_held(work, split, samples, threads) for split in choices}


def _bytes_held(work: Workload, split: Split, samples: int, threads: int) -> float:
    # What is derived from trained weights, such as their transposes, is kept from the first piece to the last.
    derived = 3 * min(work.weights, work.gradients) * (split.piece < samples)
    return (work.live * split.piece + work.gradients) * (threads if split.parallel else 1) + derived


def _cycles(work: Workload, split: Split, samples: int, threads: int) -> float:
    def piece_cycles(size: int, parallel: bool) -> float:
        team = 1 if parallel else threads
        own = size * work.live / team
        weights = work.weights * (2 if work.gradients else 1) + 2 * work.gradients
        moving = size * work.activations * 2 / _bandwidth(own, threads)
        moving += weights / _bandwidth((work.weights + work.gradients) / team, threads)
        sharing = (team > 1) * (work.kernels * _BARRIER * (not work.serial) + size * work.activations / 16)
        # Each step of a recurrent layer reads all of its weights, which takes as long as four samples' products.
        waiting = work.serial * (team * max(size, 4) - size)
        arithmetic = (size * work.products + waiting) / _PRODUCTS_PER_CYCLE
        return (arithmetic + moving) / team + work.kernels * _CALL + sharing

    pieces, rest = divmod(samples, split.piece)
    total = piece_cycles(split.piece, split.parallel) * (math.ceil(pieces / threads) if split.parallel else pieces)
    total += split.parallel * 2 * work.gradients / _bandwidth(work.gradients * threads, threads)
    if rest:  # it also has kernels of its own to compile
        total = 1.1 * (total + piece_cycles(rest, False))
    held = _bytes_held(work, split, samples, threads)
    return total + _PER_BYTE_HELD * held + _PER_BYTE_BEYOND * samples * max(0, held - _LAST_CACHE)


def _bandwidth(held: float, threads: int) -> float:
    """The bytes that a thread moves in a cycle, when it goes round this many."""
    return 32 if held <= level2_cache() else 16 if held * threads <= _LAST_CACHE else 8


def in_pieces(function: PieceFunction, batch: Sequence[Value], split: Split) -> Results[Value]:
    """What `function(batch)` gives, for a function under which samples do not affect each other."""
    samples = batch[0].shape[0]
    if samples <= split.piece:
        return function(batch)
    even = samples - samples % split.piece
    pieces = [x[:even].reshape(even // split.piece, split.piece, *x.shape[1:]) for x in batch]
    out = scan(lambda _, piece: function(piece), [], pieces, parallel=split.parallel)
    stacked = [x.reshape(even, *x.shape[2:]) for x in out.stacked]
    if even == samples:
        return Results(stacked=stacked, summed=out.summed)
    rest = function([x[even:] for x in batch])
    return Results(
        stacked=[ops.concatenate(parts) for parts in zip(stacked, rest.stacked, strict=True)],
        summed=[a + b for a, b in zip(out.summed, rest.summed, strict=True)],
    )
