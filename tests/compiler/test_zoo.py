"""What is rewritten in each transformer of diffusers, with every rewrite forced. `zoo.txt` is the table.

By default a few models run, each for a form of its own. `ALL_MODELS=1 pytest tests/compiler/test_zoo.py` runs them all.
"""

import os
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_tunedops as tt
from tests.compiler.harness import rewritten
from tests.compiler.zoo import MODELS, transformer

COLUMNS, *ROWS = (line.split() for line in Path(__file__).with_name("zoo.txt").read_text("utf-8").splitlines())
TABLE = {name: dict(zip(COLUMNS[1:], map(int, counts), strict=True)) for name, *counts in ROWS}
FEW = [
    "Flux2Transformer2DModel",
    "HeliosTransformer3DModel",
    "HiDreamImageTransformer2DModel",
    "Kandinsky5Transformer3DModel",
    "Lumina2Transformer2DModel",
    "ZImageTransformer2DModel",
]


def counted(decisions):
    """A column is a rewrite, or `rewrite:step` for those of them that take in this step."""
    applied = [(x.rewrite, ["", *x.reason.split(" + ")]) for x in decisions if x.applied]
    columns = {column: column.partition(":")[::2] for column in COLUMNS[1:]}
    return {
        column: sum(rewrite == name and step in steps for rewrite, steps in applied)
        for column, (name, step) in columns.items()
    }


def test_the_table_has_a_row_for_each_model():
    assert TABLE.keys() == MODELS.keys()


@pytest.mark.parametrize("name", MODELS if os.environ.get("ALL_MODELS") else FEW)
@torch.no_grad()
def test_a_model_gets_its_rewrites_and_keeps_its_result(name, device):
    model, inputs = transformer(name, device, torch.bfloat16)
    compiled, decisions = rewritten(model, fullgraph=False)
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        got = tree_leaves(compiled(**inputs))[0]
    # A release of PyTorch that breaks the graph in fewer places finds more.
    assert {column: min(count, TABLE[name][column]) for column, count in counted(decisions).items()} == TABLE[name]
    assert {call.op for call in calls} >= {op for op in ("rope", "rms_norm", "layer_norm", "linear") if TABLE[name][op]}

    wide, wide_inputs = transformer(name, device, torch.float32)
    eager, exact = tree_leaves(model(**inputs))[0], tree_leaves(wide(**wide_inputs))[0]
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
    assert (got - exact).norm() <= 2 * (eager - exact).norm()
