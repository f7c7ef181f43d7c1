"""The command line, as a user runs it."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import triton

import torch_tunedops as tt
from torch_tunedops._version import __version__
from torch_tunedops.cli import demo, main, models, walkthrough

ROOT = Path(__file__).parents[2]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tunedops {__version__}\n"


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ([], "required: COMMAND"),
        (["demo", "--steps", "0"], "at least 1"),
        (["demo", "--steps", "many"], "at least 1"),
        (["demo", "--model", "gpt"], "invalid choice"),
    ],
)
def test_bad_arguments_are_explained(argv, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert complaint in capsys.readouterr().err


def test_missing_diffusers_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["demo"]) == 1
    assert "-m pip install diffusers" in capsys.readouterr().err


def test_numpy_too_new_for_the_interpreter_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(numpy, "__version__", "2.10.1")
    assert main(["demo"]) == 1
    assert "-m pip install 'numpy<2.4'" in capsys.readouterr().err


def test_without_a_gpu_the_demo_searches_once_and_claims_no_speed(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "TUNEDOPS_CACHE_DIR": str(tmp_path)}

    def run(**extra):
        command = [sys.executable, "-m", "torch_tunedops", "demo", "--model", "flux", "--steps", "2"]
        done = subprocess.run(command, env=env | extra, cwd=ROOT, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    first = run()
    assert "Triton's interpreter" in first
    assert "a tiny FLUX" in first
    assert re.search(r"ours: portable +\| searched just now", first)
    assert "Our kernels ran 6 of 6 attention calls" in first
    sdpa_error, our_error = map(float, re.search(r"\| (\S+e-\d+) \| (\S+e-\d+) \|", first).groups())
    assert 0 < our_error <= 2 * sdpa_error
    assert "Not measured" in first
    assert not re.search(r"\d\.\d\dx", first)

    assert re.search(r"ours: portable +\| the cache on disk", run(TRITON_INTERPRET="1"))


def test_pytorchs_calls_are_shown_as_pytorchs(capsys):
    with tt.settings(native="always"):
        walkthrough.show("sdxl", steps=1, on_gpu=False)
    shown = capsys.readouterr().out
    assert "PyTorch's own kernel" in shown
    assert "ours:" not in shown
    assert "Our kernels ran 0 of 14 attention calls" in shown


def test_speed_is_timed_before_and_after(device, monkeypatch, capsys):
    monkeypatch.setattr(walkthrough, "SETTLE_SECONDS", 1e-9)
    monkeypatch.setattr(walkthrough, "MEASURE_SECONDS", 1e-9)
    denoiser = models.build("flux", device, tiny=True)
    denoiser.denoise(1)
    optimized = copy.deepcopy(denoiser)
    tt.optimize(optimized.model, compile=False)
    with tt.settings(native="always"), tt.trace() as calls:
        walkthrough._show_speed(denoiser, optimized)
    assert len(calls) == walkthrough.ROUNDS * 2 * 3  # Only the optimized half: two passes a round, of three blocks.
    assert re.search(r"\| Eager PyTorch .* 1\.00x \|\n\| Optimized .* \d+\.\d\dx", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("wan", {"1, 12, 32760, 32760, 128", "1, 12, 32760, 512, 128"}),
        ("flux", {"1, 24, 4608, 4608, 128"}),
        ("sd35", {"2, 38, 4429, 4429, 64"}),
        ("sdxl", {"2, 10, 4096, 4096, 64", "2, 10, 4096, 77, 64", "2, 20, 1024, 1024, 64", "2, 20, 1024, 77, 64"}),
    ],
)
def test_full_width_models_make_the_real_attention_calls(name, shapes):
    assert name in demo.MODELS
    denoiser = models.build(name, "meta")
    with walkthrough._Recorder() as recorder:
        prediction = denoiser.predict(denoiser.noise, torch.tensor(500.0))
    assert set(recorder.shapes) == shapes
    assert prediction.shape == denoiser.noise.shape
