"""A rotary embedding, with the RMSNorm before it, becomes one `rope`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, effects, pairs, payoff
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
    if not is_real(node):
        return
    if rotations := _by_comfy_kitchen(node):
        yield from _in_place_of_a_kernel(graph, rotations)
        return
    last = _before_narrowing(graph, node)
    forms = _by_swapping, _by_pairs, _by_updating_halves, _by_complex_numbers, _by_matrices
    rotation = next(filter(None, (form(graph, last) for form in forms)), None)
    if rotation is None:
        return
    is_filled = bool(rotation.fills) and graph.position[rotation.fills[-1]] > graph.position[node]
    later = [] if is_filled else _views_and_cast(graph, node, example(rotation.input).dtype)
    if not (later or is_float(node)):
        return
    ends = [node, *later] if later or is_filled else [chains.settled(graph, node)]
    end = ends[-1]
    steps = graph.between([end, *rotation.fills], [rotation.input, *rotation.tables])
    updated = {key for fill in rotation.fills for key in effects.storages(fill)}
    unchanged = [step for step in steps - {end} if updated.isdisjoint(effects.storages(step))]
    if any(graph.is_written(step, until=rotation.fills[-1] if is_filled else end) for step in unchanged):
        yield "a step of the rotation is changed in place"
        return

    def proposal(norm: rms_norm.Norm | None) -> Proposal:
        covers, objection = "rms_norm + rope" if norm else "rope", _objection(graph, rotation, end, norm)
        if rotation.has_matrices:
            objection = objection or payoff.fuses_onward(graph, end)
        build = functools.partial(_build_with_steps, rotation, norm, ends)
        return Proposal(covers, end, build, objection, rotation.fills, may_copy=not rotation.has_matrices)

    norm = rms_norm.ending_at(graph, rotation.input)
    if norm and norm.weight and steps.issuperset(graph.readers(norm.end)):
        yield proposal(norm)
    yield proposal(None)


def _in_place_of_a_kernel(graph: Graph, rotations: dict[Node, _Rotation]) -> Iterator[Proposal]:
    """Replace every result of one call. Our kernel is not known to be the faster, so the gain is the norms' passes."""

    def proposal(covers: str, norms: dict[Node, rms_norm.Norm], objection: str | None) -> Proposal:
        (end, build), *others = ((x, functools.partial(_build, rotations[x], norms.get(x), x)) for x in rotations)
        return Proposal(covers, end, build, objection, siblings=tuple(others))

    norms = {}
    for end, rotation in rotations.items():
        norm = rms_norm.ending_at(graph, rotation.input)
        if norm and norm.weight and norm.end is rotation.input and graph.sole_reader(norm.end):
            norms[end] = norm
    if len(norms) == len(rotations):
        objections = (_objection(graph, rotations[end], end, norm) for end, norm in norms.items())
        yield proposal("rms_norm + rope", norms, next(filter(None, objections), None))
    yield proposal("rope", {}, "without an RMSNorm to take in for each input, it is not known to beat comfy_kitchen")


def _objection(graph: Graph, rotation: _Rotation, end: Node, norm: rms_norm.Norm | None) -> str | None:
    if rotation.is_complex:  # Inductor has no kernels for complex numbers, so any size pays.
        return payoff.widened(graph, end)
    objection = payoff.too_small(end) or payoff.widened(graph, end)
    if objection or not rotation.has_matrices:
        return objection
    if example(end).requires_grad:
        return "gradients are recorded, for which the op would copy the matrices into tables"
    return payoff.fuses_operand(graph, (norm or rotation).input, end)


def _views_and_cast(graph: Graph, node: Node, dtype: torch.dtype) -> list[Node]:
    """List the steps, if a widened result is only viewed and then cast back to `dtype`. Rounding can come first."""
    steps: list[Node] = []
    while (step := graph.sole_reader(node)) and is_real(step) and example(step).device == example(node).device:
        before, after = example(node).dtype, example(step).dtype
        if steps and calls.read(step, "cast") and after == dtype and before.itemsize > after.itemsize:
            return [*steps, step]
        if not calls.read(step, "reshape", "permute") or after != before:
            break
        steps.append(node := step)
    return []


def _build_with_steps(rotation: _Rotation, norm: rms_norm.Norm | None, steps: list[Node], editor: Editor) -> Node:
    """`steps` are the rotation's last node, and then any `_views_and_cast`."""
    result = _build(rotation, norm, steps[0], editor)
    for before, step in itertools.pairwise(steps):
        result = editor.repeat(step, {before: result})
    return result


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


def _by_updating_halves(graph: Graph, node: Node) -> _Rotation | None:
    """Match `y = halves * cos`, with `-sin * second` and `sin * first` then added to its halves in place."""
    y = pairs.merged(node, interleaved=False)
    views = [x for x in graph.readers(y) if x is not node] if y and calls.either_way(y, "mul") else []
    updates: dict[int | None, Any] = {pairs.half(view, y): graph.sole_reader(view) for view in views if y}
    if len(views) != 2 or updates.keys() != {0, 1}:
        return None
    factors = []
    for which in (0, 1):
        fill = updates[which]
        call = calls.read(fill, "addcmul")
        if (
            not (call and call.inplace and call.input in views)
            or fill.users
            or graph.position[fill] > graph.position[node]
        ):
            return None
        factors.append([(call.tensor1, call.tensor2), (call.tensor2, call.tensor1)])
    for (halves, cos), (minus, second), (sin, first) in itertools.product(calls.either_way(y, "mul"), *factors):
        x, negated = pairs.in_pairs(graph, halves, False), calls.read(minus, "neg")
        tables: Any = pairs.for_both_halves(cos), pairs.for_both_halves(sin)
        crossed = (pairs.half(first, halves), pairs.half(second, halves)) == (0, 1)
        if x and is_float(x) and crossed and negated and negated.input is sin and _are_tables(node, *tables):
            return _Rotation(x, tables, False, tuple(sorted(updates.values(), key=graph.position.__getitem__)))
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
        if x and _are_matrices(node, matrices, example(rows).shape[-3]) and pairs.merged(node):
            return _Rotation(x, (matrices,), True)
    return None


def _by_comfy_kitchen(node: Node) -> dict[Node, _Rotation]:
    """If `node` is the first result of comfy_kitchen's product with 2x2 matrices, describe each of its results."""
    item = calls.read(node, "getitem")
    if call := calls.read(node, "kitchen_rope"):
        inputs = {node: call.x}
    elif item and (call := calls.read(item.input, "kitchen_rope_of_two")):
        # The new nodes follow the second item, so nothing may stand between the two.
        if list(item.input.users) != [node, node.next] or (item.index, node.next.args) != (0, (item.input, 1)):
            return {}
        inputs = {node: call.xq, node.next: call.xk}
    else:
        return {}
    if not all(is_float(x) and _are_matrices(x, call.freqs_cis, example(x).shape[-1] // 2) for x in inputs.values()):
        return {}
    return {end: _Rotation(x, (call.freqs_cis,), True) for end, x in inputs.items()}


def _are_matrices(node: Node, matrices: Any, count: Any) -> bool:
    if not (_are_tables(node, matrices) and is_float(matrices)):
        return False
    # With dynamic shapes even the 2x2 is symbolic, so the graph is guarded on it.
    sizes = example(matrices).shape[-3:]
    return len(sizes) == 3 and all(known(a == b) for a, b in zip(sizes, (count, 2, 2), strict=True))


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
