"""The shipped rows of the vector ops, and what the compiler makes of them."""

import json

import pytest
import torch

from tests.ops.attention.cross_compile import ARCHES
from tests.ops.vector.cross_compile import served
from tests.ops.vector.oracle import OPERATIONS
from tests.subprocesses import run_compiling
from torch_tunedops.arch import lookup
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL
from torch_tunedops.tuning.contract import Config

AMD = [name for name, arch in ARCHES.items() if arch.vendor == "amd"]
NVIDIA = [name for name in ARCHES if name not in AMD]
SHARED_OUT = [f"{names[i % len(names)]}:{op}" for names in (AMD, NVIDIA) for i, op in enumerate(OPERATIONS)]
"""All rows on all targets take minutes to compile, so each vendor's targets share the ops out."""


@pytest.mark.parametrize("name", ARCHES)
def test_every_listed_call_has_a_row_and_every_row_a_call(name):
    for op in OPERATIONS:
        assert all(task is not None for _, task in served(name, op))
        for region in OPERATIONS[op].table_shapes(ARCHES[name], torch.device("meta")):
            for task in region.tasks:
                rows = lookup(task.arch, op, task.key())
                assert any(task.accepts(Config(row.implementation, row.options)) for row in rows), (op, task.key())
                assert all(field in task.key() for field in [*region.when, *region.native_when])


def test_rows_compile_to_wide_loads_with_no_long_division():
    kernels = json.loads(run_compiling("tests.ops.vector.cross_compile", *SHARED_OUT))
    assert {kernel["name"].split()[0] for kernel in kernels} == set(ARCHES)
    for kernel in kernels:
        assert kernel["fits"] and kernel["spilled_bytes"] <= HARMLESS_SPILL, kernel
        assert kernel["wide_loads"] or not kernel["moves_tiles"], kernel
        assert not kernel["long_divisions"], kernel
