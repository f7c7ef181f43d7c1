"""accelerate's and diffusers' offloading, applied before or after quantising."""

import weakref

import pytest
import torch

import torch_tunedops as tt
from tests.integrations import tiny_models
from tests.integrations.checks import distance, require
from tests.quantization.layers import mlp, quantized_mlp, rows, run, snapshot

accelerate = require("accelerate")


def by_group(**options):
    return lambda model, device: model.enable_group_offload(torch.device(device), **options)


BLOCKS = dict(offload_type="block_level", num_blocks_per_group=1)
OFFLOADS = {
    "model": accelerate.cpu_offload_with_hook,
    "sequential": accelerate.cpu_offload,
    "sequential with buffers": lambda model, device: accelerate.cpu_offload(model, device, offload_buffers=True),
    "blocks": by_group(**BLOCKS),
    "leaves": by_group(offload_type="leaf_level"),
}
STREAMED = {
    "streamed blocks": by_group(**BLOCKS, use_stream=True),
    "streamed leaves": by_group(offload_type="leaf_level", use_stream=True, record_stream=True),
    "streamed, not pinned": by_group(offload_type="leaf_level", use_stream=True, low_cpu_mem_usage=True),
}


def flux(device):
    return tiny_models.denoiser("flux", device, torch.bfloat16)


@pytest.mark.parametrize("first", ["quantize", "offload"])
@pytest.mark.parametrize("name", [*OFFLOADS, *(pytest.param(x, marks=pytest.mark.gpu) for x in STREAMED)])
def test_offloading_changes_no_result(name, first, precision, device, any_width):
    (model, _), (resident, inputs), offload = flux("cpu"), flux("cpu"), (OFFLOADS | STREAMED)[name]
    names, inputs = tt.quantize(resident, precision), flux(device)[1]
    old = weakref.ref(model.get_submodule(names[0]).weight.untyped_storage())
    if first == "offload":
        offload(model, device)
    assert tt.quantize(model, precision) == names
    assert old() is None
    if first == "quantize":
        offload(model, device)
    expected = run(resident.to(device), **inputs, products=len(names))[0]
    for _ in range(2):
        assert distance(run(model, **inputs, products=len(names))[0], expected) < 1e-3
    assert name == "model" or not any(model.get_submodule(x).weight.is_cuda for x in names)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_removing_the_hooks_brings_back_the_8_bit_weights(precision, offload_buffers, device):
    model = accelerate.cpu_offload(mlp(), device, offload_buffers=offload_buffers)
    tt.quantize(model, precision)
    assert model[0].weight.is_meta
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(run(model.cpu(), rows()), run(quantized_mlp(precision), rows()))


def test_hooks_that_are_gone_leave_no_old_forward(device):
    model = accelerate.cpu_offload(mlp(), device)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    tt.quantize(model)
    assert torch.equal(run(model, rows()), run(quantized_mlp("fp8"), rows()))


def test_groups_go_to_disk_after_quantising(precision, device, any_width, tmp_path):
    model, inputs = flux(device)
    count = len(tt.quantize(model, precision))
    expected = run(model, **inputs, products=count)[0]
    by_group(**BLOCKS, offload_to_disk_path=str(tmp_path))(model, device)
    assert distance(run(model, **inputs, products=count)[0], expected) < 1e-3


@pytest.mark.parametrize("library", ["accelerate", "diffusers"])
def test_weights_that_are_on_disk_already_are_refused(library, device, any_width, tmp_path):
    model, inputs = flux(device)
    expected = run(model, **inputs, products=0)[0]
    if library == "accelerate":
        accelerate.disk_offload(model, tmp_path, device)
    else:
        by_group(**BLOCKS, offload_to_disk_path=str(tmp_path))(model, device)
    with pytest.raises(ValueError, match=r"is offloaded to disk.*call tt.quantize\(\) first"):
        tt.quantize(model)
    assert distance(run(model, **inputs, products=0)[0], expected) < 1e-3


def test_weights_that_their_owner_preloads_are_refused(device):
    model = torch.nn.Sequential(mlp())
    model[0].register_parameter("own", torch.nn.Parameter(torch.zeros(1)))
    accelerate.cpu_offload(model, device, preload_module_classes=["Sequential"])
    with pytest.raises(ValueError, match=r"'0\.0' is offloaded with the whole of a module"):
        tt.quantize(model)
    run(model, rows(device), products=0)


def test_the_copies_that_a_stream_reads_are_replaced(any_width):
    """A stream needs a GPU, but what diffusers prepares for one does not."""
    model, _ = flux("cpu")
    by_group(**BLOCKS, low_cpu_mem_usage=True)(model, "cpu")
    block = model.transformer_blocks[0]
    group = block._diffusers_hook.get_hook("group_offloading").group
    group.stream = object()
    group.cpu_param_dict = group._init_cpu_param_dict()
    assert "transformer_blocks.0.attn.to_q" in tt.quantize(model)
    assert {x: x.data_ptr() for x in (*block.parameters(), *block.buffers())} == {
        x: copy.data_ptr() for x, copy in group.cpu_param_dict.items()
    }


def test_an_unknown_forward_is_refused():
    model = mlp()
    forward = model[2].forward
    model[2].forward = lambda x: 2 * forward(x)
    before = snapshot(model)
    with pytest.raises(ValueError, match="the forward of '2' has been replaced"):
        tt.quantize(model)
    assert snapshot(model) == before
