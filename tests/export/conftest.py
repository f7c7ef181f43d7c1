import os
import sys

import pytest
import torch

import torch_tunedops as tt
from tests.export.model import DYNAMIC_SHAPES, EveryOp, inputs
from tests.subprocesses import need, run

COMPILER = os.environ.get("CXX", "g++")


@pytest.fixture(autouse=True)
def untuned():
    """With no search, every process picks the same kernels."""
    with tt.settings(tune="off"):
        yield


@pytest.fixture(scope="session")
def model(device):
    return EveryOp().to(device)


@pytest.fixture(scope="session")
def program(model, device):
    with tt.patch_sdpa():
        return torch.export.export(model, inputs(device), dynamic_shapes=DYNAMIC_SHAPES)


@pytest.fixture(scope="session")
def packaged(device, tmp_path_factory):
    """A function that makes a program's AOTInductor package, and returns its path."""
    need(COMPILER)
    if device == "cuda":
        from torch.utils.cpp_extension import CUDA_HOME, ROCM_HOME

        if not (CUDA_HOME or ROCM_HOME):
            pytest.skip("AOTInductor needs the GPU's toolkit")
    quickly = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}

    def make(program):
        path = str(tmp_path_factory.mktemp("package") / "model.pt2")
        return torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=dict(quickly))

    return make


@pytest.fixture(scope="session")
def package(program, packaged):
    return packaged(program)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A function that runs `make stub` for one CMake target, unoptimised, and returns the folder."""
    need("make", "cmake", COMPILER)
    folder = tmp_path_factory.mktemp("stub")

    def make(target):
        variables = [f"PYTHON={sys.executable}", f"STUB_DIR={folder}", "BUILD_TYPE=None", f"ARGS=--target {target}"]
        run("make", "stub", *variables, env={"MAKEFLAGS": None})  # `make test` hands its own variables down in this.
        return folder

    return make


@pytest.fixture(scope="session")
def stub(build):
    return build("tunedops_stub") / "libtunedops_stub.so"
