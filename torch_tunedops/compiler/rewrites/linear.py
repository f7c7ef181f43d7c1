"""`F.linear`, with the activation, gate and residual that follow it, becomes one `linear`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, pairs, payoff, torchao
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, is_float, same, same_shape

_GATED = {"gelu": "geglu", "silu": "swiglu"}


@dataclass(frozen=True)
class Epilogue:
    """The steps from a linear up to `last`.

    Attributes:
        activated_half: which half of the product is activated and multiplies the other, in a gated unit.
    """

    last: Node
    activation: str | None = None
    activated_half: int | None = None
    gate: Node | None = None
    residual: Node | None = None

    def __str__(self) -> str:
        activation = self.activation if self.activated_half is None else f"gated {self.activation}"
        steps = ("linear", activation, self.gate and "gate", self.residual and "residual")
        return " + ".join(str(step) for step in steps if step)

    @property
    def takes_two_calls(self) -> bool:
        """The op's own gated units activate the second half, with the exact GELU or SiLU."""
        return self.activated_half is not None and (self.activated_half == 0 or self.activation not in _GATED)

    def arguments(self, editor: Editor) -> dict[str, Any]:
        """Return what the op takes after the bias, if one call will do."""
        activation = self.activation if self.activated_half is None else _GATED[str(self.activation)]
        return dict(activation=activation, gate=self.gate, residual=editor.with_rows(self.residual))

    def build(self, editor: Editor, multiply: Callable[..., Node], parameters: Sequence[Node | None]) -> Node:
        """`multiply` takes the parameters, each a scalar or by output channel, and then `arguments`."""
        if not self.takes_two_calls:
            return multiply(*parameters, **self.arguments(editor))

        def half(x: Node | None, index: int) -> Node | None:
            if x is None or same(example(x).numel(), 1):
                return x
            return editor.call(operator.getitem, editor.call("chunk", x, 2), index)

        index = 1 if self.activated_half else 0
        value = multiply(*(half(x, 1 - index) for x in parameters))
        return multiply(*(half(x, index) for x in parameters), activation=self.activation, gate=value)


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    call = read_linear(node)
    if call is None:
        return
    found = epilogues(graph, node)
    if len(found) == 1:
        yield chains.why_alone(graph, node)
    for epilogue in reversed(found[1:]):
        end = chains.settled(graph, epilogue.last)
        objection = objection_to(graph, node, epilogue) or payoff.fuses_onward(graph, end)
        yield Proposal(str(epilogue), end, functools.partial(_build, call, epilogue), objection)


def read_linear(node: Node) -> SimpleNamespace | None:
    call = calls.read(node, "linear")
    if call is None or not is_float(node) or example(call.weight).dim() != 2:
        return None
    return call if call.bias is None or same_shape(example(call.bias).shape, example(node).shape[-1:]) else None


def objection_to(graph: Graph, node: Node, epilogue: Epilogue) -> str | None:
    return (
        payoff.slow_product(node)
        or payoff.too_small(node, epilogue.gate is not None)
        or payoff.fuses_operand(graph, epilogue.gate, epilogue.last)
        or payoff.fuses_operand(graph, epilogue.residual, epilogue.last)
    )


def epilogues(graph: Graph, node: Node) -> list[Epilogue]:
    """List ever longer epilogues, starting with the empty one."""
    found = [Epilogue(node)]
    if activation := chains.activated(graph, node):
        found.append(Epilogue(*activation))
    elif unit := _gated_unit(graph, node):
        found.append(unit)
    if found[-1].takes_two_calls:  # The second call's gate is taken.
        return found
    if both := chains.multiplied_and_added(graph, found[-1].last):
        return [*found, replace(found[-1], last=both[0], gate=graph.origin(both[1]), residual=graph.origin(both[2]))]
    if gate := chains.combined(graph, found[-1].last, "mul"):
        found.append(replace(found[-1], last=gate[0], gate=graph.origin(gate[1])))
    if residual := chains.combined(graph, found[-1].last, "add"):
        found.append(replace(found[-1], last=residual[0], residual=graph.origin(residual[1])))
    return found


def _gated_unit(graph: Graph, node: Node) -> Epilogue | None:
    """Match `one_half * activation(other_half)`, where nothing else reads either half."""
    whole, _ = chains.next_step(graph, node)
    parts = graph.readers(whole)
    if len(parts) == 1:
        parts = graph.readers(parts[0])
    halves = [pairs.member(graph, part) for part in parts]
    if {(half.whole, half.interleaved) if half else None for half in halves} != {(graph.origin(whole), False)}:
        return None
    if sorted(half.which for half in halves if half) != [0, 1]:
        return None
    for half, part, other in zip(halves, parts, reversed(parts), strict=True):
        activation = chains.activated(graph, part)
        product = activation and chains.combined(graph, activation[0], "mul")
        if half and activation and product and chains.next_step(graph, other) == (product[1], product[0]):
            return Epilogue(product[0], activation[1], half.which)
    return None


def _build(call: SimpleNamespace, epilogue: Epilogue, editor: Editor) -> Node:
    weight = torchao.dequantized(editor, call.weight) if torchao.is_weight_only(call.weight) else call.weight
    multiply = functools.partial(editor.call, torch.ops.tuned.linear.default, call.input)
    return epilogue.build(editor, multiply, (weight, call.bias))
