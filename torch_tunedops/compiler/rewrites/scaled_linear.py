"""`scaled_linear` becomes its two steps: the rounding of its input, and a product that takes in the steps after it.

Apart, a rounding can be shared between linears, or left to the kernel that makes the input.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue, epilogues
from torch_tunedops.compiler.values import example
from torch_tunedops.ops.scaled_linear.op import PRECISION_OF, rounds_input
from torch_tunedops.ops.vector.quantize.op import NO_NORM
from torch_tunedops.runtime.layout import dtype_name


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "scaled_linear")
    if call is None:
        return
    if example(node).requires_grad:
        yield "gradients are recorded, and its two steps have none"
    elif not rounds_input(example(call.input), example(call.weight).dtype):
        yield "the product runs in the input's dtype"
    elif has_epilogue(call):
        yield Proposal("quantize + linear", node, functools.partial(_build, graph, call, node, None))
    else:
        yield from with_epilogues(graph, node, "quantize + ", functools.partial(_build, graph, call, node))


def has_epilogue(call: SimpleNamespace) -> bool:
    return (call.activation, call.gate, call.residual) != (None, None, None)


def with_epilogues(
    graph: Graph, node: Node, first: str, build: Callable[[Epilogue, Editor], Node], objection: str | None = None
) -> Iterator[Proposal]:
    """Offer the product `node` with each of its epilogues, down to none. The op is called anyway, so any size pays."""
    for epilogue in reversed(epilogues(graph, node)):
        if epilogue.last is node:
            yield Proposal(f"{first}{epilogue}", node, functools.partial(build, epilogue), objection)
        elif not example(epilogue.last).requires_grad:
            against = (
                objection
                or payoff.slow_product(node)
                or payoff.fuses_operand(graph, epilogue.gate, epilogue.last)
                or payoff.fuses_operand(graph, epilogue.residual, epilogue.last)
            )
            end = chains.settled(graph, epilogue.last)
            yield Proposal(f"{first}{epilogue}", end, functools.partial(build, epilogue), against)


def rounded(editor: Editor, input: Node, precision: str, *norm: Any) -> list[Node]:
    """Return the rows of `input` in 8 bits, and their scales."""
    return editor.items(editor.call(torch.ops.tuned._quantize.default, editor.with_rows(input), precision, *norm))


def product(
    editor: Editor,
    rows: Sequence[Node],
    dtype: torch.dtype,
    *parameters: Node | None,
    activation: str | None = None,
    gate: Node | None = None,
    residual: Node | None = None,
    fast_accum: bool = True,
) -> Node:
    """`parameters` are the weight, its scale and the bias."""
    args = *rows, *parameters, activation, gate, residual, dtype_name(dtype), fast_accum
    return editor.call(operator.getitem, editor.call(torch.ops.tuned._scaled_product.default, *args), 0)


def _build(graph: Graph, call: SimpleNamespace, node: Node, epilogue: Epilogue | None, editor: Editor) -> Node:
    input, scale = example(call.input), example(call.weight_scale)
    dtype = graph.state[node].autocast.get(input.device.type, input.dtype)
    rows = rounded(editor, _in_place(graph, call.input), PRECISION_OF[example(call.weight).dtype], *NO_NORM)
    weight_scale = call.weight_scale
    if (scale.device, scale.dtype) != (input.device, torch.float32) or not scale.is_contiguous():
        weight_scale = editor.call("contiguous", editor.call("to", weight_scale, input.device, torch.float32))
    multiply = functools.partial(product, editor, rows, dtype)
    parameters = call.weight, weight_scale, editor.cast(call.bias, dtype)
    if epilogue is None:
        return multiply(*parameters, activation=call.activation, gate=call.gate, residual=call.residual)
    return epilogue.build(editor, multiply, parameters)


def _in_place(graph: Graph, input: Node) -> Node:
    """Rows can be rounded where they lie, so a model's copy of a slice, as of attention's result, is not needed."""
    input = graph.origin(input)
    copy = calls.read(input, "contiguous")
    return graph.origin(copy.input) if copy and not graph.is_written(input) else input
