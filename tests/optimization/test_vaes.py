"""Adapted VAEs give what they gave before."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan

import torch_tunedops as tt
from tests.emulator.fixture import emulating
from tests.integrations.checks import distance, require
from tests.optimization.vaes import noise, vae
from tests.optimization.watching import attention_calls
from torch_tunedops.arch import detect
from torch_tunedops.optimization.adapters import adapter_of
from torch_tunedops.tuning.dispatch import Dispatcher

UNWATCHED = Dispatcher.__call__

emulated = emulating("causal_conv")


@pytest.fixture(autouse=True)
def attention():
    with attention_calls() as calls, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield calls


@pytest.fixture
def convolutions(monkeypatch):
    """The input and the padding of each call."""
    calls = []

    def watched(function):
        def call(input, weight, bias=None, stride=1, padding=0, *rest):
            calls.append((input, padding))
            return function(input, weight, bias, stride, padding, *rest)

        return call

    for name in ("conv2d", "conv3d"):
        monkeypatch.setattr(F, name, watched(getattr(F, name)))
    return calls


def pair(name, device, dtype=torch.float32, compile=False):
    return tt.optimize(vae(name, device, dtype), compile=compile), vae(name, device, dtype)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()), check_stride=True)


@pytest.mark.parametrize("way", ["whole", "enable_slicing", "enable_tiling"])
@pytest.mark.parametrize("name", ["wan", "wan22", "qwen"])
def test_decoding_and_encoding(name, way, device, attention):
    models, z = pair(name, device), noise(device, 2, 4, 3, 2, 3)
    for model in models if way != "whole" else ():
        ratio = model.spatial_compression_ratio
        getattr(model, way)(*(2 * ratio,) * 4 if way == "enable_tiling" else ())
    ours, theirs = (model.decode(z).sample for model in models)
    assert_same(ours, theirs)
    assert_same(*(model.encode(theirs).latent_dist.parameters for model in models))
    assert set(attention) == {"exact"} and (len(attention) == 6 if way == "whole" else len(attention) > 6)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0, check_stride=True)


def test_16_bits_stay_and_are_as_accurate(device):
    z, (ours, theirs) = noise(device, 1, 4, 3, 3, 3, dtype=torch.bfloat16), pair("wan", device, torch.bfloat16)
    exact, got = copy.deepcopy(theirs).float().decode(z.float()).sample, ours.decode(z).sample
    assert got.dtype == torch.bfloat16
    assert distance(got, exact) < 1.5 * distance(theirs.decode(z).sample, exact)


def test_convolutions_are_channels_last_and_2d_for_an_image(device, convolutions):
    model = tt.optimize(vae("qwen", device), compile=False)
    cache = [None] * 99
    for dims in ({4}, {4, 5}, {4, 5}):
        convolutions.clear()
        model.decoder(noise(device, 1, 4, 1, 3, 5), cache, [0])
        assert {x.dim() for x, _ in convolutions} == dims
        assert all(x.movedim(1, -1).is_contiguous() for x, padding in convolutions if any(padding))
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in cache if isinstance(x, torch.Tensor))
    assert sum(any(padding) for _, padding in convolutions) > 20


@pytest.mark.hopper
def test_our_kernels_serve_a_decoder_and_nothing_is_compiled(device, graphs, monkeypatch):
    if not detect(torch.device(device)).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    z, (ours, theirs) = noise(device, 1, 4, 2, 1, 2, dtype=torch.float16), pair("narrow", device, torch.float16, True)
    for model in (ours, theirs):
        del model.decoder.mid_block.attentions[:], model.decoder.mid_block.resnets[1:]  # Less to emulate.
        del model.decoder.up_blocks[0].resnets[:], model.decoder.up_blocks[1].resnets[1:]
    with monkeypatch.context() as patch, tt.settings(native="never"), tt.trace() as calls:
        patch.setattr(Dispatcher, "__call__", UNWATCHED)
        got = ours.decode(z).sample
    assert distance(got, theirs.float().decode(z.float()).sample) < 0.01
    assert {call.implementation for call in calls} == {"hopper", "rows"} and not graphs


def test_the_users_own_compile_finds_no_graph_break(device):
    ours, theirs = pair("narrow", device)
    z, graphs = noise(device, 1, 4, 5, 2, 2), []
    for model in (ours, theirs):
        del model.decoder.up_blocks[0].resnets[:], model.decoder.mid_block.attentions[:]  # Less to trace.
        del model.decoder.up_blocks[1].resnets[1:], model.decoder.mid_block.resnets[1:]
    ours.decoder.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True, dynamic=False)
    assert_same(ours.decode(z).sample, theirs.decode(z).sample)
    assert len(graphs) <= 4
    torch.compiler.reset()


def test_either_code_goes_on_from_the_others_cache(device):
    (ours, theirs), caches = pair("wan", device), ([None] * 99, [None] * 99)
    for index, z in enumerate(noise(device, 1, 4, 4, 2, 2).split(1, dim=2)):
        got = (theirs if index % 2 else ours).decoder(z, caches[0], [0])
        assert_same(got, theirs.decoder(z, caches[1], [0]))


def test_hooks_new_layers_and_gradients_get_diffusers_code(device):
    z, (ours, theirs) = noise(device, 1, 4, 2, 2, 2), pair("narrow", device)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(x.decode(z.requires_grad_()).sample.sum(), z)[0] for x in (ours, theirs)))
    hooks = [x.decoder.conv_in.register_forward_hook(lambda _, args, y: -y) for x in (ours, theirs)]
    assert_same(ours.decode(z).sample, theirs.decode(z).sample)
    for model, hook in zip((ours, theirs), hooks, strict=True):
        hook.remove()
        model.decoder.nonlinearity = torch.nn.ReLU()
    assert_same(ours.decode(z).sample, theirs.decode(z).sample)
    require("accelerate").cpu_offload(offloaded := pair("narrow", device)[0], device)
    assert_same(offloaded.decode(z).sample, vae("narrow", device).decode(z).sample)


def test_a_vae_that_computes_something_else_is_left(monkeypatch, caplog):
    monkeypatch.setattr(autoencoder_kl_wan.WanRMS_norm, "forward", lambda self, x: x * self.gamma)
    assert adapter_of(tt.optimize(vae("wan", "cpu")).decoder) is None
    assert "in a way that we do not know" in caplog.text


def test_the_check_leaves_the_random_generator_alone():
    model, state = vae("narrow", "cpu"), torch.get_rng_state()
    assert adapter_of(tt.optimize(model).decoder) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["ltx", "hunyuan"])
def test_other_video_vaes_are_compiled_whole(name, device, graphs, attention, recwarn):
    results = []
    for model in pair(name, device, compile=True):
        torch.manual_seed(0)
        results.append(model.decode(noise(device, 1, 4, 2, 3, 3)).sample)
    assert_same(*results)
    assert not [x for x in recwarn if "runs eagerly" in str(x.message)]
    assert len(graphs) == 1 and attention == ["exact"] * (name == "hunyuan")
