"""The example of a new GPU in docs/extending.md."""

import re
from dataclasses import replace

from tests.arch.gpus import gpu
from tests.subprocesses import ROOT
from torch_tunedops.arch import load, lookup, shipped


def test_the_example_serves_its_gpu(data):
    section = (ROOT / "docs" / "extending.md").read_text("utf-8").partition("## A GPU")[2]
    (data / "sm87.json").write_text(re.search(r"```json\n(.*?)```", section, re.S)[1])
    arch, base = gpu("sm87"), load("sm86")
    assert "sm87" in shipped()
    assert (arch.obstacle, arch.donor, arch.facts) == (None, None, replace(base.facts, shared_memory=166912))
    (row,) = lookup(arch, "gated_residual", {"aligned": True})
    assert dict(row.options) == {"num_warps": 8, "per_thread": 8}
    assert load("sm87").ops == {**base.ops, "gated_residual": (row,)}
