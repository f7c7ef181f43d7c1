"""A step that overwrites a temporary, as in `y = a * b; y.addcmul_(c, d)`, becomes one that returns a new tensor.

Nothing can tell the two apart, and Inductor would do the same later. The rewrites then need to know only one form.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from torch.fx import Node

from torch_tunedops.compiler import calls, editing, replay
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import example, is_float, same_shape, same_strides

_OUT_OF_PLACE: dict[Any, Any] = {
    "add_": "add",
    "mul_": "mul",
    "addcmul_": "addcmul",
    operator.iadd: operator.add,
    operator.imul: operator.mul,
}
_MAKERS = ("add", "sub", "mul", "addcmul", "linear", "scaled_linear", "layer_norm", "rms_norm")
"""Each returns memory of its own, which it does not keep for a backward pass."""


def stop_overwriting(graph: Graph) -> bool:
    """Say whether any step was changed. If so, what `graph` knows about writes is outdated."""
    changed = False
    for node in graph.fx.nodes:
        if calls.name_of(node) and node.target in _OUT_OF_PLACE and _overwrites_a_temporary(graph, node):
            with contextlib.suppress(Exception):  # The step stays as it is.
                changed |= _replace(graph, node)
    return changed


def _overwrites_a_temporary(graph: Graph, node: Node) -> bool:
    target: Any = node.args[0]
    maker = calls.read(target, *_MAKERS)
    if maker is None or maker.inplace or not is_float(target) or graph.state[node].transforms:
        return False
    earlier = [x for x in graph.readers(target) if graph.position[x] < graph.position[node]]
    return not earlier and graph.state[target].region == graph.state[node].region


def _replace(graph: Graph, node: Node) -> bool:
    target: Any = node.args[0]
    for operand in node.all_input_nodes:
        editing.require_ordinary(graph, operand)
    old = example(target)
    with replay.faking(old, graph.state[node], set()):
        new = replay.run(node, example, _OUT_OF_PLACE[node.target])
    if new.dtype != old.dtype or not same_shape(new.shape, old.shape) or not same_strides(new, old):
        return False
    node.target = _OUT_OF_PLACE[node.target]
    target.replace_all_uses_with(node, lambda user: graph.position[user] > graph.position[node])
    # Later views are of the old fake value, so that stays with the step's result.
    node.meta["example_value"], target.meta["example_value"] = old, new
    return True
