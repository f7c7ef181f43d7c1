"""A linear that torchao quantised, weight and input, becomes `scaled_linear` on the same 8-bit weight."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from torch_tunedops.compiler import torchao
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import read_linear
from torch_tunedops.compiler.values import example
from torch_tunedops.ops.scaled_linear.op import rounds_input


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = read_linear(node)
    if call is None or not torchao.is_quantized(call.weight) or torchao.is_weight_only(call.weight):
        return

    def build(editor: Editor) -> Node:
        operands = call.input, *torchao.unwrapped(editor, call.weight), editor.cast(call.bias, example(node).dtype)
        return editor.call(torch.ops.tuned.scaled_linear.default, *operands)

    if reason := torchao.unknown_form(call.weight):
        yield reason
    elif example(node).requires_grad or example(call.input).requires_grad:
        yield "gradients are recorded, and torchao's differ from the op's"
    elif not rounds_input(example(call.input), example(call.weight).qdata.dtype):
        yield "this GPU has no matrix units for the weight's dtype"
    else:
        yield Proposal(f"torchao's {type(example(call.weight)).__name__}", node, build)
