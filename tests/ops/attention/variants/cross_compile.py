"""Compile the variants' kernels, with every feature on, for GPUs that are not here."""

import json
import sys

import torch

from tests.ops.attention.cross_compile import ARCHES
from torch_tunedops.arch.probe import MATRIX_INSTRUCTIONS
from torch_tunedops.ops.attention import block_sparse
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.runtime.resources import resources


def tasks_for(arch, dim, is_packed, everything=True):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q = empty(1, 4096, 8, dim, dtype=torch.bfloat16).transpose(1, 2)
    call = AttentionArgs(q, q, q, longest_query=1024, longest_key=1024)
    if everything:
        call = call._replace(slopes=empty(8), sink=empty(8), seed=empty(1, dtype=torch.int64))
        call = call._replace(
            attn_mask=None if is_packed else empty(4096, 4096), left=99, right=9, softcap=30.0, dropout_p=0.1
        )
    if is_packed:
        call = call._replace(query_starts=empty(5, dtype=torch.int32), key_starts=empty(5, dtype=torch.int32))
    out, lse = WITH_LSE.allocate(*call)
    saved = (out, None, out, lse, call.attn_mask is not None)
    return WITH_LSE.task_on(arch, q.device, *call), BACKWARD.task_on(arch, q.device, *saved, *call)


def inspect(task, config):
    for launch in task.program(config).launches:
        compiled = launch.compile(task.arch.target)
        code, needs = compiled.asm["amdgcn" if task.arch.vendor == "amd" else "ptx"], resources(compiled)
        yield dict(
            fits=needs.shared <= task.arch.shared_memory,
            matrix=bool(MATRIX_INSTRUCTIONS.search(code)),
            spilled=needs.spilled,
        )


def blocks(name):
    q = torch.empty(1, 8, 4096, 128, dtype=torch.bfloat16, device="meta")
    call = (q, q, q, q.new_empty(1, 8, 32, 32, dtype=torch.bool), 128, None)
    task = block_sparse.BACKWARD.task_on(ARCHES[name], q.device, q, *block_sparse.WITH_LSE.allocate(*call), *call)
    return list(inspect(task, task.defaults()[0]))


def hopper(dim):
    forward, backward = tasks_for(ARCHES["sm90"], dim, is_packed=False, everything=False)
    configs = [(forward, forward.candidates(False)[0]), (backward, backward.candidates(False)[0])]
    assert {config.implementation for _, config in configs} == {"hopper"}
    return [kernel for task, config in configs for kernel in inspect(task, config)]


if __name__ == "__main__":
    name, layout = sys.argv[1:]
    if name == "hopper":
        print(json.dumps(hopper(int(layout))))
    elif layout == "blocks":
        print(json.dumps(blocks(name)))
    else:
        tasks = tasks_for(ARCHES[name], 64, layout == "packed")
        print(json.dumps([kernel for task in tasks for kernel in inspect(task, task.defaults()[-1])]))
