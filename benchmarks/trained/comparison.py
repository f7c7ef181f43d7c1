"""Run one model in float32, in bf16, and in bf16 with each kind of 8-bit linear."""

from __future__ import annotations

import copy
import math

import torch_tunedops as tt
from benchmarks import torchao_linears
from benchmarks.results import Json
from benchmarks.trained.subjects import Subject
from torch_tunedops.runtime.layout import PRECISIONS


def method(device: str) -> str:
    common = "eager, against the float32 model; the 8-bit models are bf16 otherwise, and convert the same linears"
    if device == "cuda":
        return f"{common}; ours run on our kernels"
    return (
        f"{common}; ours run on PyTorch's ops, which round both factors as the kernels do; torchao's fp8 refuses "
        "the CPU, so its own primitives round both factors, which are then multiplied in float32"
    )


def measure(subject: Subject, device: str) -> Json:
    model = subject.model.to(device).eval().requires_grad_(False)
    exact = subject.run(model)
    # An image's PSNR against itself is infinite.
    found = {"float32": {name: x for name, x in subject.judge(exact, exact).items() if math.isfinite(x)}}
    model = model.bfloat16()
    found["bf16"] = subject.judge(subject.run(model), exact)
    for precision in PRECISIONS:
        ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
        names = tt.quantize(ours, precision)
        if torchao_linears.quantize(theirs, precision, names) != names:
            raise RuntimeError("torchao did not convert the same linears")
        with tt.settings(native="never" if device == "cuda" else "always"), tt.trace() as calls:
            found[precision] = subject.judge(subject.run(ours), exact)
        if not any(call.op == "quantize" for call in calls):
            raise RuntimeError(f"no input was rounded to {precision} here, so the figures would be too good")
        found[f"torchao-{precision}"] = subject.judge(subject.run(theirs), exact)
    converted = sum(model.get_submodule(name).weight.numel() for name in names)
    share = converted / sum(x.numel() for x in model.parameters())
    return {"inputs": subject.inputs, "linears": len(names), "share": share, "contenders": found}
