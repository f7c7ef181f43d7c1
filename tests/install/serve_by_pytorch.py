"""Use all of the package where no kernel can run, and print what a user would be told, as JSON."""

import contextlib
import io
import json
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import torch_tunedops as tt
from tests.ops.samples import SAMPLES, assert_near
from torch_tunedops.cli import main


def ops():
    for sample in SAMPLES.values():
        tensors = [x.requires_grad_() for x in sample.tensors()]
        with torch.no_grad():
            assert_near(sample.ours(*tensors), sample.exact(*tensors), sample.dtype)
        ours, exact = (torch.autograd.grad(f(*tensors).square().sum(), tensors[0]) for f in (sample.ours, sample.exact))
        torch.testing.assert_close(ours, exact, atol=0.02, rtol=0.02)


def patches():
    q = torch.randn(1, 16, 2, 64, dtype=torch.bfloat16)
    heads_first = [q.transpose(1, 2)] * 3
    expected, ends = F.scaled_dot_product_attention(*heads_first).transpose(1, 2), torch.tensor([0, 16]).int()
    with tt.patch_sdpa(), tt.patch_flash_attn(), tt.patch_sageattention():
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from sageattention import sageattn

        for out in (
            F.scaled_dot_product_attention(*heads_first).transpose(1, 2),
            flash_attn_func(q, q, q),
            flash_attn_varlen_func(q[0], q[0], q[0], ends, ends, 16, 16)[None],
            sageattn(q, q, q, tensor_layout="NHD"),
        ):
            torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)


@torch.no_grad()
def quantized_and_compiled():
    x = torch.randn(4, 512)
    for precision in ("fp8", "int8"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(2)))
        expected = model(x)
        assert tt.quantize(model, precision)
        assert (model(x) - expected).norm() < 0.1 * expected.norm()
    compiled = torch.compile(model, backend="tuned", fullgraph=True, options={"attention_precision": "fp8"})
    torch.testing.assert_close(compiled(x), model(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    with tt.trace() as calls, warnings.catch_warnings(record=True) as caught:
        ops()
        patches()
        quantized_and_compiled()
    assert {call.op for call in calls} >= set(SAMPLES)
    assert all(call.implementation == "native" and call.reason for call in calls)
    assert sys.modules.get("triton") is None  # Other libraries must not take it for installed.
    with contextlib.redirect_stdout(io.StringIO()) as info:
        assert main(["info"]) == 0
    print(json.dumps({"info": info.getvalue(), "warnings": [str(x.message) for x in caught]}))
