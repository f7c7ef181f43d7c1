"""Each distinct kernel takes seconds to compile, so tests share a few dtypes and head dims. Lengths are free."""

import functools

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.kernels import Kernel
from tests.ops.attention.oracle import random_call
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention import block_sparse
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.rounding import PACKED
from torch_tunedops.ops.attention.skipping.op import KEPT_BLOCKS
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE


def _kernel(name, device):
    arch = detect(torch.device(device))
    if not (arch.has_wgmma or arch.is_interpreter if name == "hopper" else arch.has_matrix_units):
        pytest.skip(f"the {name} kernel does not run on {arch.name}")
    return Kernel(name)


@pytest.fixture(autouse=True)
def emulated(request, device):
    """Without a GPU, a test that is marked `hopper` runs those kernels in the emulator."""
    if device != "cpu" or not request.node.get_closest_marker("hopper"):
        yield
        return
    from tests.emulator.launch import hopper_on_the_cpu

    _forget()
    with hopper_on_the_cpu():
        yield
    _forget()


def _forget():
    dispatcher.forget()
    sparse = (block_sparse.BLOCK_SPARSE_ATTN, block_sparse.WITH_LSE, block_sparse.BACKWARD)
    for op in (WITH_LSE, PACKED, KEPT_BLOCKS, BACKWARD, *sparse):
        op.dispatcher.forget()


@pytest.fixture(scope="session", params=["portable", pytest.param("hopper", marks=pytest.mark.hopper)])
def kernel(request, device):
    return _kernel(request.param, device)


@pytest.fixture(scope="session")
def portable(device):
    """For calls that only the portable kernel covers."""
    return _kernel("portable", device)


@pytest.fixture(scope="session")
def hopper(device):
    return _kernel("hopper", device)


@pytest.fixture(params=[(torch.float16, 64), (torch.bfloat16, 128)], ids=["fp16-64", "bf16-128"])
def make(request):
    """`random_call`, for each of the two shared kinds."""
    dtype, dim = request.param
    return functools.partial(random_call, dtype=dtype, dim=dim)


@pytest.fixture
def cold(tmp_path):
    """An op that has seen no call, with an empty cache. Yields the cache's folder."""
    _forget()
    with tt.settings(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
    _forget()


@pytest.fixture
def untuned():
    with tt.settings(tune="off"):
        yield


@pytest.fixture
def ours_only():
    with tt.settings(tune="off", native="never"):
        yield
