"""A linear of two concatenated tensors reads each where it is, and sums over both in one accumulator.

The concatenation is then never written, and an activation that feeds it can be fused with its own linear.

The parts of an 8-bit linear have scales of their own, and so take a product each, of which the second adds the first.
Rounding that partial sum to bf16 keeps its range, and costs far less than the 8 bits do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue, epilogues, objection_to, read_linear
from torch_tunedops.compiler.rewrites.scaled_linear import has_epilogue
from torch_tunedops.compiler.values import example, is_last_dim
from torch_tunedops.library.checks import estimate
from torch_tunedops.ops.matmul.problem import SEAM_UNIT
from torch_tunedops.ops.scaled_linear.op import rounds_input
from torch_tunedops.runtime.layout import FLOATS

_NARROWEST_PART = 1024  # No narrower one has been timed.


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = read_linear(node) or calls.read(node, "scaled_linear")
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
    elif calls.name_of(node) == "scaled_linear":
        yield from _in_two_products(graph, node, call, list(joined.tensors), found)
    elif found[-1].takes_two_calls:
        yield "its gated unit takes two calls"
    else:
        for epilogue in reversed(found):
            objection = (
                objection_to(graph, node, epilogue)
                or payoff.too_small(node, modulated=True)  # Even with no gate: so few tiles fill the GPU badly.
                or _objection(*(estimate(x.shape[-1]) for x in parts))
            )
            build = functools.partial(_build, call, list(joined.tensors), dtype, epilogue)
            yield Proposal(f"cat + {epilogue}", chains.settled(graph, epilogue.last), build, objection)


def _objection(first: int, rest: int, unit: int = 8) -> str | None:
    if min(first, rest) < _NARROWEST_PART or first % SEAM_UNIT or rest % unit:
        return "a part is narrow or unaligned"
    return None


def _build(call: SimpleNamespace, parts: list[Node], dtype: torch.dtype, epilogue: Epilogue, editor: Editor) -> Node:
    cast = functools.partial(editor.cast, dtype=dtype)
    inputs = (x if example(x).is_contiguous() else editor.call("contiguous", x) for x in map(cast, parts))
    factors = *inputs, cast(call.weight)
    others = cast(call.bias), *epilogue.arguments(editor).values()
    return editor.call(torch.ops.tuned._split_linear.default, *factors, *others)


def _in_two_products(
    graph: Graph, node: Node, call: SimpleNamespace, parts: list[Node], found: list[Epilogue]
) -> Iterator[Offer]:
    first, rest = (estimate(example(part).shape[-1]) for part in parts)
    if has_epilogue(call) or found[-1].activation:
        yield "an activation needs the whole sum"
    elif not rounds_input(example(call.input), example(call.weight).dtype):
        yield "the product runs in the input's dtype"
    elif any(x and example(x).dtype == torch.float16 for x in (node, found[-1].residual)):
        yield "a partial sum could overflow float16"
    else:
        for epilogue in reversed(found):
            objection = objection_to(graph, node, epilogue) or _objection(first, rest, unit=16)
            build = functools.partial(_build_two, call, parts, epilogue)
            yield Proposal(f"cat + {epilogue}", chains.settled(graph, epilogue.last), build, objection)


def _build_two(call: SimpleNamespace, parts: list[Node], epilogue: Epilogue, editor: Editor) -> Node:
    seam = example(parts[0]).shape[-1]
    seam = seam if isinstance(seam, int) else editor.call("size", parts[0], -1)

    def added(total: Node | None, part: Node, columns: slice, bias: Node | None) -> Node:
        operands = part, editor.call(operator.getitem, call.weight, (..., columns)), call.weight_scale, bias
        return editor.call(torch.ops.tuned.scaled_linear.default, *operands, gate=epilogue.gate, residual=total)

    partial = added(editor.with_rows(epilogue.residual), parts[0], slice(seam), call.bias)
    return added(partial, parts[1], slice(seam, None), None)
