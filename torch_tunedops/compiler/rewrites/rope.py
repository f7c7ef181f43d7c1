"""A rotary embedding, with the RMSNorm before it, becomes one `rope`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, pairs, payoff
from torch_tunedops.compiler.editing import Editor, Offer, Proposal
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites import rms_norm
from torch_tunedops.compiler.values import example, is_float, same


@dataclass(frozen=True)
class _Rotation:
    """`tables` are the cosines and the sines, or one complex tensor."""

    input: Node
    tables: tuple[Node, ...]
    interleaved: bool
    fills: tuple[Node, ...] = ()


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    if not is_float(node):
        return
    rotation = _by_swapping(graph, node) or _by_pairs(graph, node) or _by_complex_numbers(graph, node)
    if rotation is None:
        return
    end = node if rotation.fills else chains.settled(graph, node)
    steps = graph.between([end, *rotation.fills], [rotation.input, *rotation.tables])
    if any(graph.is_written(step, until=(end, *rotation.fills)[-1]) for step in steps - {end}):
        yield "a step of the rotation is changed in place"
        return

    def proposal(norm: rms_norm.Norm | None) -> Proposal:
        def build(editor: Editor) -> Node:
            input, extra = (norm.input, dict(norm_weight=norm.weight, eps=norm.eps)) if norm else (rotation.input, {})
            tables = _tables(editor, rotation.tables)
            return editor.call(
                torch.ops.tuned.rope.default,
                editor.with_rows(input),
                *tables,
                interleaved=rotation.interleaved,
                **extra,
            )

        # Inductor has no kernels for complex numbers, so there any size pays.
        small = payoff.too_small(end, "rope") if len(rotation.tables) == 2 else None
        objection = small or payoff.widened(graph, end)
        return Proposal("rms_norm + rope" if norm else "rope", end, build, objection, rotation.fills, may_copy=True)

    norm = rms_norm.ending_at(graph, rotation.input)
    if norm and norm.weight and steps.issuperset(graph.readers(norm.end)):
        yield proposal(norm)
    yield proposal(None)


def _by_swapping(graph: Graph, node: Node) -> _Rotation | None:
    """Match `x * cos + join(-second, first) * sin`."""
    for straight, crossed in calls.either_way(node, "add"):
        for swapped, sin in _factors(graph, crossed):
            joined = pairs.joined(graph, swapped)
            negated = joined and calls.read(joined.first, "neg")
            if not (joined and negated) or joined.fills:
                continue
            x = pairs.whole_of(graph, joined.second, negated.input, joined.interleaved)
            for input, cos in _factors(graph, straight):
                if x and input is x and _are_tables(node, cos, sin):
                    return _Rotation(x, (cos, sin), joined.interleaved)
    return None


def _by_pairs(graph: Graph, node: Node) -> _Rotation | None:
    """Match `join(first * cos - second * sin, second * cos + first * sin)`."""
    joined = pairs.joined(graph, node)
    if joined is None:
        return None
    difference = calls.read(graph.copied(joined.first) or joined.first, "sub")
    terms = calls.either_way(graph.copied(joined.second) or joined.second, "add")
    if difference is None:
        return None
    for first, cos in _factors(graph, difference.input):
        for second, sin in _factors(graph, difference.other):
            x = pairs.whole_of(graph, first, second, joined.interleaved)
            if x is None or not _are_tables(node, cos, sin):
                continue
            if any((second, cos) in _factors(graph, a) and (first, sin) in _factors(graph, b) for a, b in terms):
                return _Rotation(x, (cos, sin), joined.interleaved, joined.fills)
    return None


def _by_complex_numbers(graph: Graph, node: Node) -> _Rotation | None:
    """Match `view_as_real(view_as_complex(pairs) * table).flatten(-2)`."""
    merged = pairs.merged(node)
    real = calls.read(merged, "view_as_real")
    for numbers, table in calls.either_way(real and real.input, "mul"):
        view = calls.read(numbers, "view_as_complex")
        x = view and pairs.in_pairs(graph, view.input, True)
        value = example(table)
        if x and isinstance(value, torch.Tensor) and value.dtype == torch.complex64 and value.dim():
            return _Rotation(x, (table,), True) if same(value.shape[-1], example(numbers).shape[-1]) else None
    return None


def _factors(graph: Graph, node: Any) -> list[tuple[Any, Any]]:
    return [(graph.origin(a), graph.origin(b)) for a, b in calls.either_way(graph.origin(node), "mul")]


def _are_tables(node: Node, *tables: Any) -> bool:
    """A table that is broadcast along its last dim is left out, since the op would read that size as half a row."""
    values = [example(table) for table in tables]
    return all(map(is_float, tables)) and all(
        x.dim() and x.device == example(node).device and not same(x.shape[-1], 1) for x in values
    )


def _tables(editor: Editor, tables: tuple[Node, ...]) -> list[Node | None]:
    if len(tables) == 1:
        real = editor.call(torch.view_as_real, editor.call("resolve_conj", tables[0]))
        tables = tuple(editor.call(operator.getitem, real, (..., index)) for index in range(2))
    return list(map(editor.with_rows, tables))
