"""`torch._scaled_mm`, with the steps that follow it, becomes our product. The model's rounding of its input stays."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, payoff
from torch_tunedops.compiler.editing import Editor, Offer
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue
from torch_tunedops.compiler.rewrites.scaled_linear import product, with_epilogues
from torch_tunedops.compiler.values import example, is_float, same, same_shape


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = calls.read(node, "scaled_mm")
    if call is None:
        return
    if reason := _unknown_form(call, node):
        yield reason
        return
    objection = payoff.slow_product(node) or payoff.too_small(node)
    if not call.use_fast_accum:
        objection = objection or payoff.long_promoted_sum(call.input)
    view = graph.sole_reader(node)
    if view is not None and (leading := _leading_sizes(view, node)):
        yield from with_epilogues(graph, view, "8-bit ", functools.partial(_build, call, node, leading), objection)
    yield from with_epilogues(graph, node, "8-bit ", functools.partial(_build, call, node, ()), objection)


def _unknown_form(call: SimpleNamespace, node: Node) -> str | None:
    m, n = example(node).shape
    if not example(call.input).dtype == example(call.mat2).dtype == torch.float8_e4m3fn:
        return "a factor is not float8_e4m3fn"
    if call.scale_result is not None or not is_float(node):
        return "its result is scaled or 8-bit"
    if example(node).dtype == torch.float16:
        return "its result is float16, and our sums may pass through bfloat16"
    for scale, shape in (example(call.scale_a), (m, 1)), (example(call.scale_b), (1, n)):
        if scale.dtype != torch.float32 or not (same(scale.numel(), 1) or same_shape(scale.shape, shape)):
            return "a factor has a scale for each block"
    return "gradients are recorded, and the op has none" if example(node).requires_grad else None


def _leading_sizes(view: Node, node: Node) -> Sequence[Any]:
    """If `view` only divides the rows of `node` into several dims, return their sizes as the model gave them."""
    if view.target not in ("reshape", "view", torch.reshape) or view.kwargs or view.args[0] is not node:
        return ()
    sizes: Any = view.args[1] if len(view.args) == 2 else view.args[1:]
    if isinstance(sizes, list | tuple) and same_shape(example(view).shape[-1:], example(node).shape[-1:]):
        return sizes[:-1]
    return ()


def _build(call: SimpleNamespace, node: Node, leading: Sequence[Any], epilogue: Epilogue, editor: Editor) -> Node:
    input = editor.call(torch.unflatten, call.input, 0, leading) if leading else call.input
    rows, dtype = (input, call.scale_a), example(node).dtype
    multiply = functools.partial(product, editor, rows, dtype, fast_accum=call.use_fast_accum)
    bias = call.bias and editor.call("flatten", call.bias)
    return epilogue.build(editor, multiply, (editor.call("t", call.mat2), editor.call("flatten", call.scale_b), bias))
