"""Compile 8-bit linears for GPUs that are not here, and print what the compiler made of each kernel, as JSON.

python -m tests.ops.scaled_linear.cross_compile sm90:fp8:plain gfx1100:int8:residual
"""

import json
import sys

import torch

from tests.ops.attention.cross_compile import ARCHES
from tests.ops.matmul.cross_compile import inspect
from torch_tunedops.ops.scaled_linear.product import SCALED_PRODUCT
from torch_tunedops.ops.vector.quantize.op import QUANTIZE
from torch_tunedops.runtime.layout import PRECISIONS
from torch_tunedops.tuning.tabulate import meta

META = torch.device("meta")


def task_for(arch, precision, kind, m=4096, n=3072, k=3072):
    if kind == "quantize":
        return QUANTIZE.task_on(arch, META, meta(m, k), precision, "layer_norm", None, None, 1e-6, meta(k), meta(k))
    dtype, fp32 = PRECISIONS[precision], torch.float32
    factors = meta(m, k, dtype=dtype), meta(m, 1, dtype=fp32), meta(n, k, dtype=dtype), meta(n, dtype=fp32)
    rest = {
        "plain": (None, None, None, "bfloat16"),
        "gelu": ("gelu_tanh", None, None, "bfloat16"),
        "promoted": (None, meta(n), meta(m, n), "bfloat16"),
        "geglu": ("geglu", None, None, "float16"),
        "residual": (None, meta(n), meta(m, n), "bfloat16"),
        "chained": ("gelu_tanh", None, None, "float8_e4m3fn"),
    }[kind]
    return SCALED_PRODUCT.task_on(arch, META, *factors, meta(n), *rest, kind != "promoted")


if __name__ == "__main__":
    kernels = []
    for argument in sys.argv[1:]:
        name, precision, kind = argument.split(":")
        task = task_for(ARCHES[name], precision, kind)
        kernels += inspect(task, task.candidates(False)[0])
    print(json.dumps(kernels, indent=1))
