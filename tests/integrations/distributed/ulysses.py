"""diffusers' Ulysses context parallelism, under the patch."""

from unittest import mock

import torch
from diffusers import ContextParallelConfig, WanTransformer3DModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import torch_tunedops as tt
from tests.ops.attention.oracle import noise
from tests.ops.samples import kernels
from torch_tunedops.cli.accuracy import error_between


def tiny_wan(dtype):
    torch.manual_seed(0)
    size = dict(num_attention_heads=2, attention_head_dim=32, ffn_dim=64, num_layers=1, text_dim=32)
    return WanTransformer3DModel(**size).to(dtype)


@torch.no_grad()
def predict(model):
    """As a pipeline calls it: diffusers' hooks take a tuple and no other output."""
    latents, text = (noise(*shape, dtype=model.dtype) for shape in [(1, 16, 2, 8, 8), (1, 12, 32)])
    return model(latents, torch.tensor([500.0]), text, return_dict=False)[0].float()


def check_wan_matches_one_process():
    exact, model = predict(tiny_wan(torch.float32)), tiny_wan(torch.float16)
    rounding = error_between(predict(model), exact).relative_l2

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses"))
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides the rank by it.
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2, mesh=mesh))
    with tt.settings(native="never"), tt.patch_sdpa(), tt.trace() as calls, CommDebugMode() as communication:
        parallel = predict(model)

    assert kernels(calls) == ["flash_attn"] * 2
    assert communication.get_comm_counts()[torch.ops.c10d_functional.all_to_all_single] >= 4
    assert error_between(parallel, exact).relative_l2 <= 1.5 * rounding < 0.01
