"""Prefetch a graph's kernels for a Hopper on a fake driver, and print where they were compiled."""

import json
import sys

import torch
import torch.nn.functional as F
import triton

from tests.tuning.record_launches import SM90, install
from torch_tunedops._compat import compiler
from torch_tunedops.compiler import prefetch, rewrite
from torch_tunedops.ops.vector.norm.op import LAYER_NORM
from torch_tunedops.runtime import workers


def main(library):
    install(library)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_tunedops") and hasattr(module, "detect"):
            module.detect = lambda device: SM90
    compiler.compile_processes, prefetch.usable_cpus = lambda: 2, lambda: 3
    seen = []
    triton.knobs.compilation.listener = lambda *, src, cache_hit, **_: seen.append((src.name, cache_hit))

    def backend(module, inputs):
        rewrite(module, force=True)
        prefetch.start(module)
        prefetch._pool(2).shutdown()
        return lambda x: [x]

    def compile_candidates(x):
        task = LAYER_NORM.task(x, None, None, 1e-5, None, None)
        return [task.program(config).compile(SM90.target) for config in task.candidates(False)]

    x = torch.empty(4096, 1024, dtype=torch.bfloat16)
    torch.compile(lambda x: F.layer_norm(x, (1024,)), backend=backend, dynamic=False)(x)
    found = {"prefetched": len(seen), "workers": len(workers._idle)}
    compile_candidates(x)
    found |= {"needed": len(seen), "compiled here": [name for name, hit in seen if not hit]}

    workers._idle.clear()
    workers._START = "raise SystemExit(1)"
    workers.allow()
    compile_candidates(x[:, :8])
    print(json.dumps(found | {"compiled here with a broken worker": list({name for name, hit in seen if not hit})}))


if __name__ == "__main__":
    main(sys.argv[1])
