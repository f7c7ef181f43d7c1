"""PyTorch's own SDPA samples. Importing them changes global flags, so another process does it."""

import subprocess
import sys

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import Call, assert_right, formula

EXPORT = """
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db
(info,) = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
samples = [s for dtype in (torch.float16, torch.bfloat16) for s in info.sample_inputs("cpu", dtype)]
torch.save([((s.input, *s.args), dict(s.kwargs)) for s in samples], sys.argv[1])
"""


@pytest.mark.usefixtures("untuned")
def test_opinfo_samples(tmp_path, device):
    path = tmp_path / "samples.pt"
    done = subprocess.run([sys.executable, "-c", EXPORT, path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    checked = set()
    for args, kwargs in torch.load(path, map_location=device):
        dropout = kwargs.get("dropout_p", 0.0)
        with tt.settings(native="race" if dropout else "never"):
            out = tt.scaled_dot_product_attention(*args, **kwargs)
        call = Call(*args, *(kwargs.get(name) for name in ("attn_mask", "is_causal", "scale", "enable_gqa")))
        if dropout:
            assert out.shape == formula(call).shape
            assert out.isfinite().all()
        else:
            assert_right(out, call, label=f"{[tuple(x.shape) for x in args]}, {list(kwargs)}:")
            checked.add(out.dtype)
    assert checked == {torch.float16, torch.bfloat16}
