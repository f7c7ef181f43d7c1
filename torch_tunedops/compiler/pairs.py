"""The ways in which models split the last dim into pairs, of neighbours or of halves, and join them again."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from torch_tunedops.compiler import calls
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, is_float, is_last_dim, is_real, same, same_shape, slice_of
from torch_tunedops.library.checks import known


class Member(NamedTuple):
    """The first (0) or second (1) element of each of the pairs of `whole`."""

    whole: Node
    which: int
    interleaved: bool


class Joined(NamedTuple):
    """`fills` are the two assignments, where the pairs are written into an empty tensor."""

    first: Node
    second: Node
    interleaved: bool
    fills: tuple[Node, ...] = ()


def member(graph: Graph, node: Any) -> Member | None:
    item = calls.read(graph.origin(node), "getitem")
    if item is None or not is_float(node):
        return None
    if found := _sliced(item.index, item.input):
        return Member(graph.origin(item.input), *found)
    if isinstance(item.index, tuple) and item.index in ((..., 0), (..., 1)):
        whole = in_pairs(graph, item.input, True)
        return Member(whole, item.index[1], True) if whole else None
    parts = calls.read(item.input, "chunk", "split", "unbind")
    if parts is None or item.index not in (0, 1) or len(example(item.input)) != 2:
        return None
    if calls.name_of(item.input) != "unbind":
        even = is_last_dim(parts.dim, parts.input) and same_shape(*(x.shape for x in example(item.input)))
        return Member(graph.origin(parts.input), item.index, False) if even else None
    interleaved = is_last_dim(parts.dim, parts.input)
    if not (interleaved or parts.dim in (-2, example(parts.input).dim() - 2)):
        return None
    whole = in_pairs(graph, parts.input, interleaved)
    return Member(whole, item.index, interleaved) if whole else None


def whole_of(graph: Graph, first: Any, second: Any, interleaved: bool) -> Node | None:
    """Return the tensor whose pairs are made of `first` and `second`."""
    a, b = member(graph, first), member(graph, second)
    return a.whole if a and a == (a.whole, 0, interleaved) and b == (a.whole, 1, interleaved) else None


def in_pairs(graph: Graph, node: Any, interleaved: bool) -> Node | None:
    """If `node` is a tensor with its last dim reshaped to (n, 2), or to (2, n) for halves, return that tensor."""
    node = graph.origin(node)
    call = calls.read(node, "reshape")
    return graph.origin(call.input) if call and _splits_last_dim(call.input, node, interleaved) else None


def in_rows(graph: Graph, node: Any) -> Node | None:
    """If `node` is a tensor with its last dim reshaped to (n, 1, 2), return that tensor."""
    node = graph.origin(node)
    call = calls.read(node, "reshape")
    if call is None or not is_float(node) or example(call.input).dtype != example(node).dtype:
        return None
    before, after = example(call.input).shape, example(node).shape
    fits = len(after) == len(before) + 2 > 2 and same_shape(before[:-1], after[:-3]) and same(after[-2], 1)
    # Beside a symbolic n, the 2 is an expression that only a guard can settle.
    return graph.origin(call.input) if fits and known(after[-1] == 2) else None


def half(node: Any, paired: Node) -> int | None:
    """If `node` is `paired[..., :1, :]` or `paired[..., 1:, :]`, for a shape that ends in (2, n), say which."""
    item = calls.read(node, "getitem")
    cut = slice_of(item.index, paired) if item and item.input is paired else None
    if cut is None or cut.dim != example(paired).dim() - 2 or cut.step != 1:
        return None
    return next((which for which in (0, 1) if same(cut.start, which) and known(cut.stop == which + 1)), None)


def for_both_halves(node: Any) -> Node | None:
    """If `node` is a tensor with a dim of size 1 put before its last, return that tensor."""
    call = calls.read(node, "reshape")
    if call is None or not is_real(node) or example(call.input).dtype != example(node).dtype:
        return None
    before = example(call.input).shape
    return call.input if before and same_shape((*before[:-1], 1, before[-1]), example(node).shape) else None


def column(graph: Graph, node: Any) -> tuple[Node, int] | None:
    """If `node` is `x[..., 0]` or `x[..., 1]`, return `x` and the index."""
    item = calls.read(node, "getitem")
    index = item and item.index
    if not (item and isinstance(index, tuple) and len(index) == 2 and index[0] is ... and type(index[1]) is int):
        return None
    return graph.origin(item.input), index[1]


def merged(node: Any, interleaved: bool = True) -> Node | None:
    """The reverse of `in_pairs`."""
    call = calls.read(node, "reshape")
    return call.input if call and _splits_last_dim(node, call.input, interleaved) else None


def joined(graph: Graph, node: Any) -> Joined | None:
    if calls.read(node, "empty_like"):
        return _assigned(graph, node)
    for source, interleaved in [(node, False), (merged(node), True)]:
        call = calls.read(source, "stack" if interleaved else "cat")
        if call is None or not calls.is_pair(call.tensors):
            continue
        if is_last_dim(call.dim, source) and same_shape(*(example(x).shape for x in call.tensors)):
            return Joined(call.tensors[0], call.tensors[1], interleaved)
    return None


def _assigned(graph: Graph, node: Node) -> Joined | None:
    """Match two assignments that fill `node` before anything else uses it."""
    fills = tuple(sorted(node.users, key=graph.position.__getitem__)[:2])
    found = {}
    for fill in fills:
        call = calls.read(fill, "setitem")
        if call is None or call.input is not node or not is_real(call.value) or fill.users:
            return None
        found[_sliced(call.index, node)] = call.value
    for interleaved in (True, False):
        if found.keys() == {(0, interleaved), (1, interleaved)}:
            return Joined(found[0, interleaved], found[1, interleaved], interleaved, fills)
    return None


def _sliced(index: Any, whole: Any) -> tuple[int, bool] | None:
    """If `whole[index]` is one member of each pair, return which, and whether the pairs are interleaved."""
    cut = slice_of(index, whole)
    if cut is None or not is_last_dim(cut.dim, whole):
        return None
    width = example(whole).shape[-1]
    for which in (0, 1):
        if cut.step == 2 and same(cut.start, which) and same(cut.stop, width):
            return which, True
        if cut.step == 1 and same(2 * cut.start, which * width) and same(2 * cut.stop, (which + 1) * width):
            return which, False
    return None


def _splits_last_dim(flat: Any, paired: Any, interleaved: bool) -> bool:
    if not (is_real(flat) and is_real(paired)) or example(flat).dtype != example(paired).dtype:
        return False
    before, after = example(flat).shape, example(paired).shape
    return (
        len(after) == len(before) + 1 >= 2
        and same_shape(before[:-1], after[:-2])
        and same(after[-1 if interleaved else -2], 2)
    )
