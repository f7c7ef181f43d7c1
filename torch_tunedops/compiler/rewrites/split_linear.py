"""A linear of two concatenated tensors reads each where it is, and sums over both in one accumulator.

The concatenation is then never written, and an activation that feeds it can be fused with its own linear.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue, epilogues, objection_to, read_linear
from torch_tunedops.compiler.values import example, is_last_dim
from torch_tunedops.library.checks import estimate
from torch_tunedops.ops.matmul.problem import SEAM_UNIT
from torch_tunedops.runtime.layout import FLOATS

_NARROWEST_PART = 1024  # No narrower one has been timed.


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = read_linear(node)
    joined = call and calls.read(call.input, "cat")
    if not (call and joined) or not calls.is_pair(joined.tensors) or not is_last_dim(joined.dim, node):
        return
    parts, dtype = [example(part) for part in joined.tensors], example(node).dtype
    if dtype not in FLOATS or any(
        x.dim() != example(node).dim() or x.dtype != example(call.input).dtype for x in parts
    ):
        return
    found = epilogues(graph, node)
    if graph.sole_reader(call.input) is not node:
        yield "the concatenation is read elsewhere too"
    elif any(example(epilogue.last).requires_grad for epilogue in found):
        yield "gradients are recorded, and the op has none"
    elif found[-1].takes_two_calls:
        yield "its gated unit takes two calls"
    else:
        for epilogue in reversed(found):
            objection = objection_to(graph, node, epilogue) or _objection(*(estimate(x.shape[-1]) for x in parts))
            build = functools.partial(_build, call, list(joined.tensors), dtype, epilogue)
            yield Proposal(f"cat + {epilogue}", chains.settled(graph, epilogue.last), build, objection)


def _objection(first: int, rest: int) -> str | None:
    if min(first, rest) < _NARROWEST_PART or first % SEAM_UNIT or rest % 8:
        return "a part is narrow or unaligned"
    return None


def _build(call: SimpleNamespace, parts: list[Node], dtype: torch.dtype, epilogue: Epilogue, editor: Editor) -> Node:
    def cast(x: Node) -> Node:
        """Autocast leaves a private op's arguments alone."""
        return x if example(x).dtype == dtype else editor.call("to", x, dtype)

    inputs = (x if example(x).is_contiguous() else editor.call("contiguous", x) for x in map(cast, parts))
    factors = *inputs, cast(call.weight)
    others = call.bias and cast(call.bias), *epilogue.arguments(editor).values()
    return editor.call(torch.ops.tuned._split_linear.default, *factors, *others)
