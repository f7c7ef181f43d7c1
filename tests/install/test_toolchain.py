"""Without a usable Triton, or without a compiler, PyTorch serves and the user is told what to install."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from triton.runtime.build import compile_module_from_src

import torch_tunedops as tt
from tests.subprocesses import run, run_module
from torch_tunedops._compat import toolchain
from torch_tunedops.arch import detect, detection
from torch_tunedops.cli import info, main
from torch_tunedops.compiler.backend import tuned
from torch_tunedops.library import registry
from torch_tunedops.tuning.contract import Unsupported
from torch_tunedops.tuning.progress import forget_warnings


def shadowing(folder, source):
    """Variables under which `import triton` runs `source`."""
    (folder / "triton.py").write_text(source)
    return {"PYTHONPATH": folder, "CUDA_VISIBLE_DEVICES": ""}


def test_without_triton_or_a_compiler_pytorch_serves_everything(tmp_path):
    env = shadowing(tmp_path, "raise OSError('no DLL')")
    told = json.loads(run_module("tests.install.serve_by_pytorch", env=env | {"CXX": tmp_path / "none"}))
    assert "Triton fails to import (OSError('no DLL')): " in told["info"].partition("To install:")[2]
    (warning,) = [text for text in told["warnings"] if "uncompiled" in text]
    assert "g++" in warning


CALL = """
import torch, torch_tunedops as tt
from torch_tunedops.cli import main
with tt.trace() as calls:
    assert torch.ops.tuned.add(torch.ones(2), torch.ones(2)).tolist() == [2, 2]
assert calls[0].implementation == "native"
main(["info"])
"""


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("__version__ = '3.2.0'", "Triton 3.2.0 is older than 3.6"),
        ("raise ModuleNotFoundError(name='triton')", "Triton is not installed: "),
    ],
    ids=["old", "missing"],
)
def test_a_triton_that_is_of_no_use(tmp_path, source, fault):
    assert fault in run(sys.executable, "-c", CALL, env=shadowing(tmp_path, source)).stdout


def test_an_older_torch_is_refused_in_words(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+rocm6.4")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, but this is 2\.9\.1\+rocm6\.4"):
        runpy.run_path(toolchain.__file__)


def test_a_vendors_prerelease_is_taken_for_its_release(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+eb65b36.nv26.02")
    monkeypatch.setattr(triton, "__version__", "3.6.0+rocm7.2.0.gitba5c1517")
    assert runpy.run_path(toolchain.__file__)["TRITON_FAULT"] is None


@pytest.mark.parametrize(
    ("platform", "build", "advice"),
    [
        ("win32", "cuda", "triton-windows"),
        ("win32", "hip", "triton-windows"),
        ("linux", "hip", "torch for ROCm"),
        ("linux", "xpu", "torch for XPU"),
        ("linux", "cuda", "pip install torch==2."),
        ("linux", None, "a build of torch for your GPU"),
    ],
)
def test_the_advice_suits_the_platform(monkeypatch, platform, build, advice):
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform=platform))
    for name in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, name, "1.0" if name == build else None)
    assert advice in toolchain._how_to_get_triton()


def test_max_autotune_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(toolchain, "TRITON_FAULT", "Triton is not installed")
    with pytest.raises(ImportError, match="max_autotune needs Triton"):
        tt.max_autotune([], key=[])


@pytest.fixture
def gpu_without_a_compiler(monkeypatch, tmp_path):
    """A GPU whose driver starts as Triton's do: by building a C module."""

    class Driver:
        active = property(lambda self: compile_module_from_src("int x;", "driver"))

    card = SimpleNamespace(name="Card", major=9, minor=0, multi_processor_count=1, shared_memory_per_block_optin=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(detection, "_gpu", detection._gpu.__wrapped__)
    monkeypatch.setattr(triton.runtime, "driver", Driver())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    forget_warnings()
    return torch.device("cuda:0")


def test_without_a_compiler_a_gpu_has_no_kernels_and_info_says_why(gpu_without_a_compiler, monkeypatch, capsys):
    arch = detect(gpu_without_a_compiler)
    assert arch.target is None and "Failed to find C compiler" in arch.obstacle and "gcc" in arch.obstacle
    monkeypatch.setattr(info, "devices", lambda: [gpu_without_a_compiler])
    assert main(["info"]) == 0
    assert f"To install:     {arch.obstacle}" in capsys.readouterr().out


def test_without_a_compiler_a_gpus_call_goes_to_pytorch_with_a_warning(gpu_without_a_compiler):
    device, x = gpu_without_a_compiler, torch.empty(1, 2, 16, 64, device="meta")
    (op,) = (op for op in registry.OPS if op.name == "matmul")
    with pytest.warns(RuntimeWarning, match="gcc"), pytest.raises(Unsupported, match="C compiler"):
        op.task_on(detect(device), device, x, x.mT)


def test_without_a_compiler_the_backend_leaves_a_gpus_graph_as_it_is(gpu_without_a_compiler):
    module = torch.fx.symbolic_trace(lambda x: x.sin())
    with FakeTensorMode():
        x = torch.empty(3, device=gpu_without_a_compiler)
    for node in module.graph.nodes:
        node.meta["example_value"] = x
    with pytest.warns(RuntimeWarning, match="uncompiled.*C compiler"), tt.rewrites() as decisions:
        compiled = tuned(module, [x])
    assert torch.equal(compiled(torch.ones(3)), torch.ones(3).sin())
    assert decisions and all(not x.applied and "C compiler" in x.reason for x in decisions)
