"""`tt.optimize` on pipelines: which models it takes, what it says and refuses, and offloading and LoRAs."""

import copy
import logging

import diffusers
import pytest
import torch

import torch_tunedops as tt
from tests.integrations import tiny_models, tiny_pipelines
from tests.integrations.checks import distance, require
from tests.optimization.watching import attention_calls
from torch_tunedops.arch import detection
from torch_tunedops.optimization.adapters import adapter_of
from torch_tunedops.optimization.parts import parts_of

accelerate = require("accelerate")


def wan(device="cpu"):
    return tiny_pipelines.pipeline("wan", device, torch.float32)


def two_wans():
    pipe = wan()
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    return pipe


def adapted(pipe):
    models = {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
    return {name for name, model in models.items() if any(map(adapter_of, model.modules()))}


def dtypes(model):
    return {weight.dtype for weight in model.parameters()}


def test_a_whole_pipeline_gives_its_picture_and_saves(device, graphs, attention_only, tmp_path, capsys):
    pipe = tiny_pipelines.pipeline("flux", device, torch.float32)
    expected = tiny_pipelines.generate("flux", pipe)
    capsys.readouterr()
    assert tt.optimize(pipe) is pipe
    assert sorted(capsys.readouterr().err.splitlines()) == [
        "tt.optimize: transformer: 1 FluxSingleTransformerBlock and 1 FluxTransformerBlock to be compiled in the first "
        "call, exact attention",
        "tt.optimize: vae: 1 Decoder and 1 Encoder to be compiled in the first call, exact attention",
    ]
    with attention_calls() as calls:
        assert distance(tiny_pipelines.generate("flux", pipe), expected) < 1e-3
    assert calls == ["exact"] * 5 and len(graphs) == 3
    pipe.save_pretrained(tmp_path)
    loaded = type(pipe.transformer).from_pretrained(tmp_path / "transformer").to(device)
    torch.testing.assert_close(loaded.state_dict(), pipe.transformer.state_dict(), rtol=0, atol=0)


def test_both_denoisers_go_to_8_bits_and_the_vae_stays_exact(any_width):
    pipe = tt.optimize(two_wans(), precision="fp8", compile=False)
    assert adapted(pipe) == {"transformer", "transformer_2", "vae"}
    assert dtypes(pipe.transformer) == dtypes(pipe.transformer_2) == {torch.float32, torch.float8_e4m3fn}
    assert dtypes(pipe.vae) == dtypes(pipe.text_encoder) == {torch.float32}
    with attention_calls() as calls, tt.settings(attention_precision="int8"):
        tiny_pipelines.generate("wan", pipe)
    assert calls == ["fp8"] * 4 + ["exact"] * 2


def test_the_denoiser_has_the_latest_tolerance_and_the_vae_none(capsys):
    pipe = tt.optimize(
        tt.optimize(wan(), attention_tolerance=0.2, compile=False), attention_tolerance=0.05, compile=False
    )
    assert "transformer: exact attention that may skip blocks, up to an error of 0.05\n" in capsys.readouterr().err
    with attention_calls("attention_tolerance") as calls, tt.settings(attention_tolerance=0.3):
        tiny_pipelines.generate("wan", pipe)
    assert calls == [0.05] * 4 + [0] * 2
    with pytest.raises(ValueError, match="attention_tolerance must be a finite number"):
        tt.optimize(pipe, attention_tolerance=-1)


def test_compiled_blocks_have_the_latest_tolerance(graphs, attention_only, device):
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    model, x = Attention(), torch.ones(1, 1, 4, 16, dtype=torch.float16, device=device)
    with attention_calls("attention_tolerance") as calls, tt.settings(attention_tolerance=0.3):
        for tolerance in (0.05, 0):
            tt.optimize(model, attention_tolerance=tolerance)(x)
    assert calls == [0.05, 0] and len(graphs) == 2


def test_each_controlnet_is_a_denoiser():
    pipe = tiny_pipelines.pipeline("sdxl", "cpu", torch.float32)
    nets = [diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(4,)) for _ in range(2)]
    parts = parts_of(diffusers.StableDiffusionXLControlNetPipeline(**pipe.components, controlnet=nets))
    assert parts.denoisers == {"unet": pipe.unet, "controlnet.nets.0": nets[0], "controlnet.nets.1": nets[1]}
    assert parts.vaes == {"vae": pipe.vae}


def test_bad_arguments_raise_before_anything_changes(any_width):
    pipe = two_wans()
    tt.quantize(pipe.transformer_2, "int8")
    for arguments, error, text in [
        (dict(precision="fp4"), ValueError, "precision must be"),
        (dict(precision=["fp8"]), ValueError, "precision must be"),
        (dict(compile="no"), TypeError, "compile must be"),
        (dict(precision="fp8"), ValueError, "transformer_2 is in int8 already"),
    ]:
        with pytest.raises(error, match=text):
            tt.optimize(pipe, **arguments)
    with pytest.raises(TypeError, match=r"pipeline_or_model must be .* but is a str"):
        tt.optimize("a checkpoint")
    assert adapted(pipe) == set() and dtypes(pipe.transformer) == {torch.float32}


def test_precision_can_fall_but_not_rise_and_the_users_own_choice_of_linears_stays(any_width):
    model = tt.optimize(tt.optimize(wan().transformer), precision="fp8")
    assert torch.float8_e4m3fn in dtypes(tt.optimize(model, precision="fp8"))
    with pytest.raises(ValueError, match="in fp8 already"):
        tt.optimize(model)
    model = wan().transformer
    tt.quantize(model, skip=["*.ffn"])
    tt.optimize(tt.optimize(model), precision="fp8")
    assert dtypes(model.blocks[0].ffn) == {torch.float32}


def test_what_is_left_is_explained(monkeypatch, caplog, any_width):
    def said(pipe, **arguments):
        caplog.clear()
        with caplog.at_level(logging.INFO, "torch_tunedops"):
            tt.optimize(pipe, **arguments)
        return caplog.text

    pipe = wan()
    with monkeypatch.context() as patch:
        patch.setattr(detection, "_INTERPRETING", False)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert "nothing is changed, because PyTorch finds no CUDA" in said(pipe, precision="fp8")
    assert adapted(pipe) == set() and dtypes(pipe.transformer) == {torch.float32}
    pipe.vae, block = diffusers.AutoencoderTiny(), pipe.transformer.blocks[0]
    block.forward = mine = lambda *args: args[0]
    block.attn1.to_q.forward = mine
    text = said(pipe, precision="fp8")
    assert "vae: left as it was; AutoencoderTiny is not a VAE whose structure we know" in text
    assert "replaced the forward of 1 WanTransformerBlock" in text and "linears are not converted" in text
    assert block.forward is mine and "vae" not in adapted(pipe)
    pipe.transformer.compile(backend="eager")
    assert "compiled already" in said(pipe)


def test_the_logger_takes_the_lines_once_it_has_a_level(capsys, caplog):
    for level, count in [(logging.INFO, 1), (logging.WARNING, 0)]:
        caplog.clear()
        with caplog.at_level(level, "torch_tunedops"):
            tt.optimize(torch.nn.Linear(2, 2))
        assert len(caplog.records) == count and not capsys.readouterr().err


def by_group(**options):
    return lambda model, device: model.enable_group_offload(torch.device(device), **options)


OFFLOADS = {
    "model": (accelerate.cpu_offload_with_hook, 1),
    "blocks": (by_group(offload_type="block_level", num_blocks_per_group=1), 1),
    "sequential": (accelerate.cpu_offload, 0),
    "leaves": (by_group(offload_type="leaf_level"), 0),
}


@pytest.mark.parametrize("name", OFFLOADS)
def test_offloading_comes_before_or_after(name, device, graphs, attention_only):
    (offload, count), (resident, inputs) = OFFLOADS[name], tiny_models.denoiser("wan", device, torch.float32)
    before, after = (tiny_models.denoiser("wan", "cpu", torch.float32)[0] for _ in range(2))
    offload(before, device)
    tt.optimize(before)
    offload(tt.optimize(after), device)
    for model in (before, after):
        with attention_calls() as calls:
            assert distance(model(**inputs)[0], resident(**inputs)[0]) < 1e-3
        assert calls == ["exact"] * 2
    assert count <= len(graphs) <= 2 * count


def test_removing_the_hooks_brings_back_the_compiled_blocks(device, graphs, attention_only):
    model, inputs = tiny_models.denoiser("wan", device, torch.float32)
    accelerate.hooks.remove_hook_from_module(tt.optimize(accelerate.cpu_offload(model, device)), recurse=True)
    with attention_calls() as calls:
        model(**inputs)
    assert calls == ["exact"] * 2 and len(graphs) == 1


def test_loras_are_loaded_swapped_and_unloaded(device, graphs, attention_only):
    require("peft")

    def lora(seed):
        torch.manual_seed(seed)
        shapes = dict(A=(4, tiny_models.WIDTH), B=(tiny_models.WIDTH, 4))
        return {f"transformer.blocks.0.attn1.to_v.lora_{x}.weight": torch.randn(shapes[x]) for x in shapes}

    def results(pipe, optimize):
        pipe.load_lora_weights(lora(0), adapter_name="first")
        model, inputs = optimize(pipe).transformer, tiny_models.denoiser("wan", device, torch.float32)[1]
        yield model(**inputs)[0]
        pipe.load_lora_weights(lora(1), adapter_name="first", hotswap=True)
        yield model(**inputs)[0]
        pipe.unload_lora_weights()
        yield model(**inputs)[0]
        pipe.load_lora_weights(lora(2), adapter_name="second")
        yield model(**inputs)[0]

    expected = list(results(wan(device), lambda pipe: pipe))
    with attention_calls() as calls:
        got = list(results(wan(device), tt.optimize))
    assert max(map(distance, got, expected)) < 1e-3 < min(map(distance, expected, expected[1:]))
    assert calls == ["exact"] * 8 and len(graphs) == 3
