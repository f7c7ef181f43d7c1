"""Compile attention kernels for GPUs that are not here, and print what the compiler made of each, as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_tunedops.arch import Arch, load, shipped
from torch_tunedops.arch.probe import MATRIX_INSTRUCTIONS
from torch_tunedops.ops.attention import shapes
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.problem import reduce_call
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.runtime.resources import resources
from torch_tunedops.tuning.contract import Config


def _arch(name, facts):
    backend, target = ("cuda", int(name.removeprefix("sm"))) if facts.vendor == "nvidia" else ("hip", name)
    # The number of processors shapes a grid, but no kernel. This is an H100's.
    return Arch(name, name, 132, facts.shared_memory, GPUTarget(backend, target, facts.wave_size))


ARCHES = {name: _arch(name, load(name).facts) for name in shipped() if "matrix_units" in load(name).facts.features}


def task_for(arch, dim, dtype=torch.bfloat16, mask=None, causal=False, v_dim=None, length=4096, q_len=None, **changes):
    """Describe a call to `arch`. `mask` is such as "key-bool", "dense-additive" or "dense-float32".

    `changes` replace fields of the `Problem`.
    """
    q_len, v_dim = q_len or length, v_dim or dim
    q, k, v = (
        torch.empty(2, rows, 8, width, dtype=dtype, device="meta").transpose(1, 2)
        for rows, width in ((q_len, dim), (length, dim), (length, v_dim))
    )
    if mask is not None:
        kind, values = mask.split("-")
        mask_dtype = dtype if values == "additive" else getattr(torch, values)
        mask = torch.empty(2, 1, q_len if kind == "dense" else 1, length, dtype=mask_dtype, device="meta")
    result = shapes.output_layout(q, k, v, mask, False)
    problem = replace(reduce_call(q, k, v, mask, causal, None, result), **changes)
    return AttentionTunable(FLASH_ATTN, arch, q.device, problem)


def compile_for(task, config):
    """Return the last kernel. Any before it only list its blocks."""
    return [launch.compile(task.arch.target) for launch in task.program(config).launches][-1]


def inspect(task, config):
    compiled = compile_for(task, config)
    needs, code = resources(compiled), compiled.asm["amdgcn" if task.arch.vendor == "amd" else "ptx"]
    return {
        "config": str(config),
        "shared": needs.shared,
        "limit": task.arch.shared_memory,
        "spilled_bytes": needs.spilled,
        "matrix": bool(MATRIX_INSTRUCTIONS.search(code)),
        "mfma_sizes": sorted(set(re.findall(r"v_mfma_f32_(\d+)x", code))),
        "waves_per_eu": getattr(compiled.metadata, "waves_per_eu", None),
    }


def disassemble(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def instruction_order(compiled):
    """Spell a Hopper kernel's products as M, its exponentials as e, its waits as w and its maxima of three as 3."""
    letters = {"HGMMA": "M", "MUFU.EX2": "e", "WARPGROUP.DEPBAR": "w", "VIMNMX3": "3"}
    return "".join(letters[name] for name in re.findall("|".join(map(re.escape, letters)), disassemble(compiled)))


def main(cases):
    found = []
    for case in cases:
        arch, implementation, index = ARCHES[case.pop("arch")], case.pop("implementation"), case.pop("index", 0)
        options, order = case.pop("options", {}), case.pop("order", False)
        task = task_for(arch, **case | {"dtype": getattr(torch, case.get("dtype", "bfloat16"))})
        config = [c for c in task.candidates(False) if c.implementation == implementation][index]
        config = Config.of(implementation, **config.as_dict() | options)
        found.append(inspect(task, config) | ({"order": instruction_order(compile_for(task, config))} if order else {}))
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
