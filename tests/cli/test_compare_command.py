import re

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import torch_tunedops as tt
from tests.integrations import tiny_pipelines
from tests.quantization.models import unconditional_unet
from torch_tunedops._settings import current
from torch_tunedops._trace import TraceRecord
from torch_tunedops.cli import compare
from torch_tunedops.quantization import selection


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tt.settings(native="always"):
        yield


@pytest.fixture(scope="module")
def ddpm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddpm")
    torch.manual_seed(0)
    diffusers.DDPMPipeline(unconditional_unet(128), diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    tiny_pipelines.pipeline("wan", "cpu", torch.float32).save_pretrained(folder)
    return folder


def frames(path):
    with Image.open(path) as image:
        return np.stack([np.asarray(frame) for frame in ImageSequence.Iterator(image)])


def test_psnr():
    black = np.zeros((2, 4, 4, 3), np.uint8)
    assert compare.psnr(black, black + 51) == compare.psnr(black + 51, black) == pytest.approx(13.98, abs=0.01)
    assert compare.psnr(black, black) == float("inf")


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_it_writes_both_pictures_and_prints_their_psnr(tunedops, ddpm, precision):
    options = "--skip", "*.to_k", "--dtype", "float16"
    with tt.trace() as calls:
        out = tunedops("compare", ddpm, "--steps", 2, "--precision", precision, *options).out
    assert sum(call.op == "scaled_linear" for call in calls) == 3 * 2 * 2
    exact, rounded = frames("comparison/exact.png"), frames(f"comparison/{precision}.png")
    assert exact.shape == (1, 8, 8, 3) and compare.psnr(exact, rounded) > 30
    assert f"PSNR: {compare.psnr(exact, rounded):.1f} dB\n" in out and "In 8 bits: 3 linears" in out
    assert out.startswith("DDPMPipeline in float16 on ")
    assert re.search(rf"exact +[\d.]+ s  comparison/exact.png\n{precision} +[\d.]+ s  \S+  [\d.]+x\n", out)


@pytest.mark.parametrize(("options", "expected"), [((), "fp8"), (("--exact-attention",), "exact")])
def test_a_video_has_8_bit_attention_only_in_its_denoiser(tunedops, wan, monkeypatch, options, expected):
    monkeypatch.setattr(selection, "NARROWEST", 1)
    seen = {"WanTransformerBlock": [], "WanDecoder3d": []}
    sizes = "--steps", 1, "--height", 16, "--width", 16, "--frames", 3, "--guidance", 1
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: seen.get(type(module).__name__, []).append(current().attention_precision)
    ):
        out = tunedops("compare", wan, "--prompt", tiny_pipelines.PROMPT, *sizes, *options).out
    assert seen["WanTransformerBlock"] == ["exact", "exact", expected, expected]
    assert set(seen["WanDecoder3d"]) == {"exact"} and current().attention_precision == "exact"
    exact, rounded = frames("comparison/exact.png"), frames("comparison/fp8.png")
    assert exact.shape == (3, 16, 16, 3) and 20 < compare.psnr(exact, rounded) < 100
    assert f"PSNR: {compare.psnr(exact, rounded):.1f} dB over 3 frames" in out


def test_compile_gives_the_backend_the_precision(tunedops, ddpm, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda _, **options: asked.append(options))
    tunedops("compare", ddpm, "--steps", 1, "--compile", "--attention-tolerance", 0.1)
    assert asked == [
        dict(backend="tuned", options={"attention_precision": precision, "attention_tolerance": tolerance})
        for precision, tolerance in [("exact", 0), ("fp8", 0.1)]
    ]


def test_a_tolerance_alone_reaches_only_the_denoisers_second_run(tunedops, ddpm, capsys):
    seen, options = [], ("--steps", 1, "--precision", "exact")
    assert "nothing to compare" in tunedops.fails("compare", ddpm, *options)
    with pytest.raises(SystemExit):
        tunedops("compare", ddpm, "--attention-tolerance", "nan")
    assert "finite number of 0 or more" in capsys.readouterr().err
    with (
        tt.settings(attention_tolerance=0.3),
        torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: (
                seen.append(current().attention_tolerance) if type(module).__name__ == "Timesteps" else None
            )
        ),
    ):
        out = tunedops("compare", ddpm, *options, "--attention-tolerance", 0.05).out
    assert seen == [0, 0, 0.05, 0.05] and "0 linears" in out and "No attention call could skip blocks" in out
    assert np.array_equal(frames("comparison/exact.png"), frames("comparison/sparse.png"))


def test_what_was_skipped_is_summed_up():
    findings = torch.tensor([[[[0.2, 0.01], [0.4, 0.04]]], [[[1.0, 0.0], [0.4, 0.02]]]])
    line = compare._skipped([TraceRecord("flash_attn", "skipping", {}, "explicit", None, x) for x in findings])
    assert line == "Skipping: 2 attention calls, with a mean density of 50% and an estimated error of at most 0.040"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [(), ("--compile",), ("--offload",)])
def test_on_a_gpu(tunedops, ddpm, options):
    with tt.settings(native="race", tune="off"), tt.trace() as calls:
        out = tunedops("compare", ddpm, "--steps", 2, *options).out
    assert torch.cuda.get_device_name() in out and any(call.op == "scaled_linear" for call in calls)
    assert compare.psnr(frames("comparison/exact.png"), frames("comparison/fp8.png")) > 25


def test_it_replaces_a_picture_only_if_told_to(tunedops, ddpm, tmp_path):
    (mine := tmp_path / "fp8.png").write_text("mine")
    assert "fp8.png exists: pass another --output, or --overwrite" in tunedops.fails("compare", ddpm, "--output", ".")
    assert "fp8.png is not a folder" in tunedops.fails("compare", ddpm, "--output", mine, "--overwrite")
    assert mine.read_text() == "mine"
    tunedops("compare", ddpm, "--output", ".", "--overwrite", "--steps", 1)
    assert frames(mine).shape == (1, 8, 8, 3)


def test_bad_input_gets_one_line_and_no_picture(tunedops, ddpm, wan, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "model_index.json").write_text("{")
    for arguments, message in [
        ([tmp_path / "missing"], "is not the folder of a diffusers pipeline"),
        ([ddpm / "unet"], "is not the folder of a diffusers pipeline"),
        ([broken], "cannot load"),
        ([ddpm, "--prompt", "a cat"], "DDPMPipeline takes no --prompt"),
        ([ddpm, "--skip", "mid_blok"], "did you mean 'mid_block'?"),
        ([ddpm, "--skip", "mid_block"], "the denoiser has no linear that tt.quantize would convert"),
        ([ddpm, "--steps", 5000], "the exact run failed: `num_inference_steps`"),
        ([wan], "WanPipeline needs a --prompt"),
    ]:
        assert message in tunedops("compare", *arguments, status=1).err.splitlines()[-1]
    assert not list(tmp_path.rglob("*.png"))
