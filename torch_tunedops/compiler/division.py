"""Replace the views into one result with tensors of their own, where nothing can tell that their strides change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops._compat.pytorch import tree_leaves
from torch_tunedops.compiler import calls, editing, effects, replay
from torch_tunedops.compiler.editing import Declined, Editor
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, same_shape, same_strides


@dataclass(frozen=True)
class Division:
    """A way to compute each of `parts`, which are all that is read of a result, by itself.

    Attributes:
        build: adds the new nodes for one part, and returns the last.
    """

    covers: str
    parts: Sequence[Node]
    build: Callable[[Editor, Node], Node]
    objection: str | None = None


def apply(graph: Graph, whole: Node, division: Division, force: bool, keep_rounding: bool) -> None:
    """Replace the parts, or raise `Declined` and leave the graph as it was."""
    if division.objection and not force:
        raise Declined(division.objection)
    if keep_rounding and example(whole).dtype != torch.float32:
        raise Declined("emulate_precision_casts would keep each part from taking in the steps after it")
    editing.require_ordinary(graph, whole)
    if graph.is_exposed(whole) or graph.is_written(whole):
        raise Declined("a part is returned or changed in place, so the parts have to share their memory")
    for part in division.parts:
        if any(graph.is_written(operand, whole, part) for operand in whole.all_input_nodes):
            raise Declined("an operand is changed in place before the result is cut")
        if graph.state[part].region != graph.state[whole].region:
            raise Declined("the result is cut beyond the edge of a `with` block")
    editors = {part: Editor(graph, whole, part) for part in division.parts}
    with editing.attempt(graph, *editors.values()):
        built = {part: division.build(editor, part) for part, editor in editors.items()}
        views = _views_of(graph, whole, {part: example(new) for part, new in built.items()})
    for node, value in views.items():
        node.meta["example_value"] = value
    for part, new in built.items():
        part.replace_all_uses_with(new)
    editing.clear_away(graph, graph.between(division.parts, whole.all_input_nodes))


def _views_of(graph: Graph, whole: Node, parts: Mapping[Node, Any]) -> dict[Node, Any]:
    """Return the new value of each view of the parts. Every other reader must give what it gave."""
    values, memory = dict(parts), effects.storages(whole)
    fresh = effects.storages_of(list(parts.values()))
    for node in graph.fx.nodes:
        sources = [x for x in node.all_input_nodes if x in values]
        if sources and _tells_strides(node):
            raise Declined("the strides of a part are read")
        if not any(node in graph.readers(x) for x in sources):
            continue
        if node.meta.get("unbacked_bindings"):
            raise Declined("what reads a part has a size that depends on the data")
        with replay.faking(example(whole), graph.state[node], set()):
            value = replay.run(node, lambda x: values.get(x, example(x)))
        is_view = not memory.isdisjoint(effects.storages(node))
        if is_view == fresh.isdisjoint(effects.storages_of(value)) or not (is_view or _alike(value, example(node))):
            raise Declined("what reads a part would have another layout, or share other memory")
        if is_view:
            values[node] = value
    return {node: value for node, value in values.items() if node not in parts}


def _tells_strides(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    return not calls.name_of(node) and any(word in name for word in ("stride", "storage", "data_ptr", "contiguous"))


def _alike(new: Any, old: Any) -> bool:
    return all(
        isinstance(a, torch.Tensor) and same_shape(a.shape, b.shape) and same_strides(a, b)
        for a, b in zip(tree_leaves(new), tree_leaves(old), strict=True)
    )
