"""Compile the rows of some architectures' tables for their targets, and print what each needs, as JSON.

python -m tests.arch.compile_tables gfx942:0 sm89:2
"""

import itertools
import json
import sys
from dataclasses import replace

import torch

from tests.ops.attention.cross_compile import ARCHES, inspect, task_for
from torch_tunedops.arch import load
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM, Variant, split_dim
from torch_tunedops.tuning.contract import Config

OP = "flash_attn"
MASKS = [f"{kind}-{values}" for kind in ("dense", "key") for values in ("float32", "additive", "bool")] + [None]
"""The heaviest first."""


def our_rows(name):
    """Number a table's rows from 1, as its errors do, and leave out those that name PyTorch."""
    return {number: row for number, row in enumerate(load(name).ops[OP], 1) if row.implementation != "native"}


def config_of(row):
    return Config(row.implementation, row.options)


def _with_dropout(task):
    problem = replace(task.problem, variant=Variant(dropout=0.1), fusable=False)
    return task.with_problem(problem)


def heaviest_calls(arch, row):
    """Yield the heaviest call that `row` matches for each pair of head dims, from the widest pair down."""

    def allowed(field, values):
        alone = replace(row, when={field: row.when[field]} if field in row.when else {})
        return [value for value in values if alone.matches({"kind": row.kind, field: value})]

    aligned = allowed("aligned", [True, False])[0]
    widths = range(MAX_HEAD_DIM, 0, -8)
    pairs = itertools.product(allowed("qk_dim", widths), allowed("v_dim", widths))
    unequal = row.kind == "unequal_dims"
    pairs = sorted((pair for pair in pairs if (pair[0] != pair[1]) == unequal), key=sum, reverse=True)
    sizes = [2**power for power in (*range(12, -1, -1), *range(13, 25))]
    fixed = {
        "dtype": getattr(torch, "float32" if row.kind == "fp32" else allowed("dtype", ["bfloat16", "float16"])[0]),
        "causal": allowed("causal", [True, False])[0],
        "q_len": allowed("q_len", sizes)[0],
        "length": allowed("kv_len", sizes)[0],
        "aligned": aligned,
        "batch": allowed("slices", sizes)[0],
        "heads": 1,
        "key_group": 2 if allowed("grouped", [False, True])[0] else 1,
    }
    if "mask_aligned" in row.when:
        fixed["mask_aligned"] = allowed("mask_aligned", [True, False])[0]
    for qk_dim, v_dim in pairs:
        tasks = (task_for(arch, qk_dim, v_dim=v_dim, mask=mask, **fixed) for mask in MASKS)
        tasks = map(_with_dropout, tasks) if row.kind == "dropout" else tasks
        yield from itertools.islice((task for task in tasks if row.matches(task.key())), 1)


def compile_third(name, third):
    """Describe the kernel of every third row, or give None for a row that the op refuses on this Triton."""
    found, compiled = {}, {}
    for number, row in list(our_rows(name).items())[int(third) :: 3]:
        config = config_of(row)
        task = next((task for task in heaviest_calls(ARCHES[name], row) if task.accepts(config)), None)
        if task is None:
            found[number] = None
            continue
        p = task.problem
        # Head dims of 256 and 248 take the same tiles as 256 and 256, so one kernel stands for both rows.
        tiles = (split_dim(p.qk_dim), split_dim(p.value_part))
        kernel = (config, tiles, p.dtype, p.variant, p.mask_kind, p.mask_dtype, p.mask_aligned, p.causal, p.aligned)
        if kernel not in compiled:
            compiled[kernel] = inspect(task, config) | {"dims": [p.qk_dim, p.v_dim], "mask": p.mask_kind}
        found[number] = compiled[kernel]
    return found


if __name__ == "__main__":
    print(json.dumps({part: compile_third(*part.split(":")) for part in sys.argv[1:]}, indent=1))
