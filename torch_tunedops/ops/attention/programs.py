"""The names of the tensors in attention's launches, and the buffers that every implementation has."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from torch_tunedops.ops.attention.problem import Backward, Problem
from torch_tunedops.runtime.launch import Launch
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.runtime.program import Program, Tensors

_INPUTS = ("query", "key", "value", "mask", "slopes", "sink", "seed", "query_starts", "key_starts")
"""SDPA's calls, and those with a block mask, have only the first four."""

GRADIENTS = ("to_query", "to_key", "to_value")


def forward(p: Problem, launches: Sequence[Launch], scratch: Mapping[str, Layout] | None = None) -> Program:
    buffers = {"out": p.result, **(scratch or {})}
    if p.variant is None:
        return Program(_INPUTS, buffers, launches)
    buffers["lse"] = dense(p.result.shape[:-1], torch.float32)
    return Program(_INPUTS, buffers, launches, operator.itemgetter(0, -1), _clear if p.variant.sequences else None)


def _clear(tensors: Tensors) -> None:
    """Some rows may belong to no sequence."""
    tensors["out"].zero_()
    tensors["lse"].fill_(-math.inf)


def backward(
    p: Backward,
    launches: Sequence[Launch],
    scratch: Mapping[str, Layout],
    initialise: Callable[[Tensors], None] | None = None,
) -> Program:
    """A sink's gradient needs the scratch buffer `delta` as a result, and a mask's `to_scores`."""
    buffers, variant = {**dict(zip(GRADIENTS, p.results, strict=False)), **scratch}, p.forward.variant
    assert variant is not None
    wanted = [*GRADIENTS, *["delta"] * variant.sink, *["to_scores"] * p.to_scores]
    places = [list(buffers).index(name) for name in wanted]

    def prepare(tensors: Tensors) -> None:
        for name in GRADIENTS if variant.sequences else ():  # Some tokens may belong to no sequence.
            tensors[name].zero_()
        if initialise is not None:
            initialise(tensors)

    saved = ("grad", "out", "lse") if p.forward.block_size else ("grad", "grad_lse", "out", "lse", "to_mask")
    inputs = (*saved, *_INPUTS)
    needed = prepare if variant.sequences or initialise else None
    return Program(inputs, buffers, launches, lambda found: [found[place] for place in places], needed)
