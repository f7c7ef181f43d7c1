"""Compile attention kernels for GPUs that are not here, and print what the compiler made of each, as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import shapes
from torch_tunedops.ops.attention.problem import reduce_call
from torch_tunedops.ops.attention.task import AttentionTask

ARCHES = {
    "sm80": Arch("sm80", "A100", 108, 163 * 1024, GPUTarget("cuda", 80, 32)),
    "sm89": Arch("sm89", "RTX 4090", 128, 99 * 1024, GPUTarget("cuda", 89, 32)),
    "sm90": Arch("sm90", "H100", 132, 227 * 1024, GPUTarget("cuda", 90, 32)),
    "gfx942": Arch("gfx942", "MI300X", 304, 64 * 1024, GPUTarget("hip", "gfx942", 64)),
    "gfx1101": Arch("gfx1101", "RX 7800 XT", 60, 64 * 1024, GPUTarget("hip", "gfx1101", 32)),
}


def task_for(arch, dim, dtype=torch.bfloat16, mask=None, causal=False, v_dim=None, length=4096):
    """Describe a call to `arch`. `mask` is such as "key-bool" or "dense-additive"."""
    q, v = (torch.empty(2, length, 8, d, dtype=dtype, device="meta").transpose(1, 2) for d in (dim, v_dim or dim))
    if mask is not None:
        rows, mask_dtype = length if "dense" in mask else 1, torch.bool if "bool" in mask else dtype
        mask = torch.empty(2, 1, rows, length, dtype=mask_dtype, device="meta")
    strides = shapes.output_strides(q, v.shape)
    problem = reduce_call(q, q, v, mask, causal, None, tuple(v.shape), strides)
    return AttentionTask(problem, arch, q.device, tuple(v.shape), strides)


def inspect(task, config):
    compiled = task.launch(task.problem, config).compile(task.arch.target)
    facts = {"config": str(config), "shared": compiled.metadata.shared, "limit": task.arch.shared_memory}
    if task.arch.target.backend == "hip":
        code = compiled.asm["amdgcn"]
        spilled = 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
        return facts | {"spilled_bytes": spilled, "matrix": bool(re.search("v_mfma|v_wmma", code))}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        code = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    letters = {"HGMMA": "M", "MUFU.EX2": "e", "WARPGROUP.DEPBAR": "w"}
    return facts | {
        "spilled_bytes": int(re.search(r"STACK:(\d+)", code)[1]),
        "matrix": "MMA" in code,
        "order": "".join(letters[name] for name in re.findall("|".join(map(re.escape, letters)), code)),
    }


def main(cases):
    found = []
    for case in cases:
        arch, implementation, index = ARCHES[case.pop("arch")], case.pop("implementation"), case.pop("index", 0)
        task = task_for(arch, **case | {"dtype": getattr(torch, case.get("dtype", "bfloat16"))})
        found.append(inspect(task, [c for c in task.candidates(False) if c.implementation == implementation][index]))
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
