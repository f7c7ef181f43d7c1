"""The rounding of an 8-bit linear's input moves into the kernel that makes the input: a norm, or the linear before.

Rows and scales must change together, so both rewrites replace the product that reads them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites import layer_norm, rms_norm
from torch_tunedops.compiler.rewrites.scaled_linear import rounded
from torch_tunedops.compiler.values import elements, example, is_float, same_shape
from torch_tunedops.library.checks import estimate
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.vector.quantize.op import NO_NORM
from torch_tunedops.runtime.layout import dtype_name


def propose_in_norm(graph: Graph, node: Node) -> Iterator[Offer]:
    if (rounding := _rounding_for(node)) is None:
        return
    last = _uncast(graph, rounding.input)
    for normed, scale, shift in _modulations(graph, last):
        norm = _norm_ending_at(graph, normed)
        if norm is None and not (scale and all(elements(x) < elements(last) for x in (scale[0], shift) if x)):
            continue
        input, *terms = norm or (graph.origin(normed), *NO_NORM[:4])
        rows = functools.partial(_normed_rows, input, rounding.precision, terms, scale, graph.origin(shift))
        steps = (terms[0], scale and "scale", shift and "shift", "quantize")
        covers = " + ".join(str(step) for step in steps if step)
        yield Proposal(covers, node, functools.partial(_build, node, rows), payoff.fuses_operand(graph, shift, last))


def propose_in_linear(graph: Graph, node: Node) -> Iterator[Offer]:
    rounding = _rounding_for(node)
    maker = rounding and _whole(rounding.input)
    call = calls.read(maker, "scaled_product")
    if not (rounding and maker and call):
        return
    *args, _, fast_accum = maker.args
    reader = graph.sole_reader(rounding.input)

    def rows(editor: Editor) -> list[Node]:
        return editor.items(editor.call(maker.target, *args, dtype_name(torch.float8_e4m3fn), fast_accum))

    if rounding.precision != "fp8":
        yield "int8 needs each row's true maximum, which a tile of the linear before does not know"
    elif call.activation in GATED or call.gate is not None or call.residual is not None:
        yield "the linear before has a gate or a residual, which leaves its result without a bound"
    elif reader is None or graph.is_written(rounding.input):
        yield "the result of the linear before is used elsewhere too"
    elif len(set(graph.consumers(reader))) > 1:
        yield "several products read the rounding, and each would repeat the linear before"
    else:
        covers = " + ".join(step for step in ("linear", call.activation, "quantize") if step)
        yield Proposal(covers, node, functools.partial(_build, node, rows), _objection(call, rounding.input))


def _objection(call: SimpleNamespace, result: Node) -> str | None:
    """The bound takes a pass over both 8-bit factors, and saves two over the 16-bit result."""
    n, k = map(estimate, example(call.weight).shape)
    m = math.prod(map(estimate, example(result).shape[:-1]))
    if (m + n) * k > 2 * m * n:
        return "the factors of the linear before are large beside its result"
    return payoff.slow_product(result) or payoff.too_small(result)


def _whole(item: Any) -> Node | None:
    call = calls.read(item, "getitem")
    return call.input if call and call.index == 0 else None


def _rounding_for(node: Node) -> SimpleNamespace | None:
    """If `node` is the result of a product whose input takes a pass of its own to round, return that call."""
    product = calls.read(_whole(node), "scaled_product")
    call = calls.read(product and _whole(product.input), "quantize")
    if not (product and call and is_float(node)) or product.input_scale not in product.input.args[0].users:
        return None
    return call if all(x is None for x in (call.norm, call.weight, call.bias, call.scale, call.shift)) else None


def _uncast(graph: Graph, node: Node) -> Node:
    while not graph.is_written(node) and (source := graph.copied(node)) is not None:
        node = source
    return node


def _modulations(graph: Graph, last: Node) -> Iterator[tuple[Node, list[Node], Node | None]]:
    """Yield the ways to read `last` as `x * (1 + scale) + shift`, the longest first. Either step may be missing."""
    for x, factor, addend in _operands(graph, last, calls.addcmul_either_way(last)):
        if scale := layer_norm.scale_in(graph, factor):
            yield _uncast(graph, x), scale, addend
    for total, shift in [*_operands(graph, last, calls.either_way(last, "add")), (last, None)]:
        scaled = _uncast(graph, total)
        for x, factor in _operands(graph, scaled, calls.either_way(scaled, "mul")):
            if scale := layer_norm.scale_in(graph, factor):
                yield _uncast(graph, x), scale, shift
        for x, factor, addend in _operands(graph, scaled, calls.addcmul_either_way(scaled)):
            if x is addend:
                yield _uncast(graph, x), [graph.origin(factor)], shift
        yield scaled, [], shift


def _operands(graph: Graph, node: Node, orders: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Keep the orders of the operands of `node` in which the first has its shape."""
    if graph.is_written(node):
        return []
    return [
        operands
        for operands in orders
        if all(is_float(x) and example(x).device == example(node).device for x in operands)
        and same_shape(example(operands[0]).shape, example(node).shape)
    ]


def _norm_ending_at(graph: Graph, node: Node) -> tuple[Any, ...] | None:
    """Return the norm's input, name, weight, bias and eps."""
    if graph.is_written(node):
        return None
    if (call := calls.read(node, "layer_norm")) and calls.has_one_dim(call.normalized_shape):
        return graph.origin(call.input), "layer_norm", graph.origin(call.weight), graph.origin(call.bias), call.eps
    norm = rms_norm.with_last_step(graph, node)
    return None if norm is None else (norm.input, "rms_norm", norm.weight, None, norm.eps)


def _normed_rows(
    input: Node, precision: str, terms: Sequence[Any], scale: Sequence[Node], shift: Node | None, editor: Editor
) -> list[Node]:
    return rounded(editor, input, precision, *terms, layer_norm.without_the_one(editor, scale), shift)


def _build(node: Node, rows: Callable[[Editor], list[Node]], editor: Editor) -> Node:
    product: Any = node.args[0]
    return editor.call(operator.getitem, editor.call(product.target, *rows(editor), *product.args[2:]), 0)
