"""A rotary embedding, with the RMSNorm before it, becomes one `rope`."""

from __future__ import annotations

import functools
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
from torch_tunedops.compiler.values import example, is_float, is_last_dim, is_real, row_order, same
from torch_tunedops.library.checks import known

_COMPLEX = (torch.complex64, torch.complex128)


@dataclass(frozen=True)
class _Rotation:
    """`tables` are the cosines and the sines, one complex tensor, or one tensor of 2x2 matrices."""

    input: Node
    tables: tuple[Node, ...]
    interleaved: bool
    fills: tuple[Node, ...] = ()

    @property
    def is_complex(self) -> bool:
        return bool(example(self.tables[0]).is_complex())

    @property
    def has_matrices(self) -> bool:
        return len(self.tables) == 1 and not self.is_complex


def propose(graph: Graph, node: Node) -> Iterator[Offer]:
    if not is_float(node):
        return
    last = _before_narrowing(graph, node)
    forms = _by_swapping, _by_pairs, _by_complex_numbers, _by_matrices
    rotation = next(filter(None, (form(graph, last) for form in forms)), None)
    if rotation is None:
        return
    end = node if rotation.fills else chains.settled(graph, node)
    steps = graph.between([end, *rotation.fills], [rotation.input, *rotation.tables])
    if any(graph.is_written(step, until=(end, *rotation.fills)[-1]) for step in steps - {end}):
        yield "a step of the rotation is changed in place"
        return

    def proposal(norm: rms_norm.Norm | None) -> Proposal:
        covers, objection = "rms_norm + rope" if norm else "rope", _objection(graph, rotation, end, norm)
        build = functools.partial(_build, rotation, norm, end)
        return Proposal(covers, end, build, objection, rotation.fills, may_copy=not rotation.has_matrices)

    norm = rms_norm.ending_at(graph, rotation.input)
    if norm and norm.weight and steps.issuperset(graph.readers(norm.end)):
        yield proposal(norm)
    yield proposal(None)


def _objection(graph: Graph, rotation: _Rotation, end: Node, norm: rms_norm.Norm | None) -> str | None:
    if rotation.is_complex:  # Inductor has no kernels for complex numbers, so any size pays.
        return payoff.widened(graph, end)
    objection = payoff.too_small(end) or payoff.widened(graph, end)
    if objection or not rotation.has_matrices:
        return objection
    if example(end).requires_grad:
        return "gradients are recorded, for which the op would copy the matrices into tables"
    return payoff.fuses_onward(graph, end) or payoff.fuses_operand(graph, (norm or rotation).input, end)


def _build(rotation: _Rotation, norm: rms_norm.Norm | None, end: Node, editor: Editor) -> Node:
    input: Any = editor.with_rows((norm or rotation).input)
    weight, eps = (norm.weight, norm.eps) if norm else (None, 1e-6)
    if not rotation.has_matrices:
        options = dict(interleaved=rotation.interleaved, norm_weight=weight, eps=eps)
        return editor.call(torch.ops.tuned.rope.default, input, *_tables(editor, rotation), **options)
    # This op's result is contiguous, so it is given the dims in the order in which the old result stores them.
    order, matrices = row_order(end), editor.call("flatten", rotation.tables[0], -3)
    if (missing := len(order) - example(matrices).dim()) > 0:
        matrices = editor.call(operator.getitem, matrices, (None,) * missing)
    others = editor.with_rows(editor.call("permute", matrices, *order)), weight, eps
    return editor.in_order(input, order, lambda x: editor.call(torch.ops.tuned._rope_by_matrices.default, x, *others))


def _before_narrowing(graph: Graph, node: Node) -> Node:
    """Tables in float64 widen a rotation, which the model then casts back. Return it if `node` is such a cast."""
    cast = calls.read(node, "cast")
    if cast and is_real(cast.input) and not is_float(cast.input) and graph.sole_reader(cast.input) is node:
        return cast.input if example(cast.input).device == example(node).device else node
    return node


def _before_widening(graph: Graph, node: Node) -> Node | None:
    cast = None if is_float(node) else calls.read(node, "cast")
    source = graph.origin(cast.input) if cast else node
    return source if is_float(source) and example(source).device == example(node).device else None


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
        x, value = x and _before_widening(graph, x), example(table)
        if x and isinstance(value, torch.Tensor) and value.dtype in _COMPLEX and value.dim():
            return _Rotation(x, (table,), True) if same(value.shape[-1], example(numbers).shape[-1]) else None
    return None


def _by_matrices(graph: Graph, node: Node) -> _Rotation | None:
    """Match a product of each pair with a 2x2 matrix, which need not be a rotation."""
    flat = calls.read(node, "reshape")
    for matrices, rows in _matrix_products(graph, flat and graph.origin(flat.input)):
        x = pairs.in_rows(graph, rows)
        if not (x and _are_tables(node, matrices) and is_float(matrices)):
            continue
        # With dynamic shapes even the 2x2 is symbolic, so the graph is guarded on it.
        sizes, wanted = example(matrices).shape[-3:], (example(rows).shape[-3], 2, 2)
        if len(sizes) == 3 and all(known(a == b) for a, b in zip(sizes, wanted, strict=True)) and pairs.merged(node):
            return _Rotation(x, (matrices,), True)
    return None


def _matrix_products(graph: Graph, node: Any) -> list[tuple[Any, Any]]:
    """Match `(m * x).sum(-1)` or `m[..., 0] * x[..., 0] + m[..., 1] * x[..., 1]`, and list `m` and `x` either way."""
    if total := calls.read(node, "sum"):
        return _factors(graph, total.input) if is_last_dim(total.dim, total.input) and not total.keepdim else []
    sums = [(a, second) for a, b in calls.either_way(node, "add") for second in _factors(graph, b)]
    sums += [(addend, (graph.origin(a), graph.origin(b))) for a, b, addend in calls.addcmul_either_way(node)]
    found = []
    for term, second in sums:
        for first in _factors(graph, term):
            m, x, other_m, other_x = (pairs.column(graph, factor) for factor in (*first, *second))
            if m and x and m[1] == x[1] in (0, 1) and (other_m, other_x) == ((m[0], 1 - m[1]), (x[0], 1 - x[1])):
                found.append((m[0], x[0]))
    return found


def _factors(graph: Graph, node: Any) -> list[tuple[Any, Any]]:
    return [(graph.origin(a), graph.origin(b)) for a, b in calls.either_way(graph.origin(node), "mul")]


def _are_tables(node: Node, *tables: Any) -> bool:
    """A table that is broadcast along its last dim is left out, since the op would read that size as half a row."""
    values = [example(table) for table in tables]
    return all(map(is_real, tables)) and all(
        x.dim() and x.device == example(node).device and not same(x.shape[-1], 1) for x in values
    )


def _tables(editor: Editor, rotation: _Rotation) -> list[Node | None]:
    tables = rotation.tables
    if rotation.is_complex:
        real = editor.call(torch.view_as_real, editor.call("resolve_conj", tables[0]))
        tables = tuple(editor.call(operator.getitem, real, (..., index)) for index in range(2))
    return [editor.with_rows(x if is_float(x) else editor.cast(x, torch.float32)) for x in tables]
