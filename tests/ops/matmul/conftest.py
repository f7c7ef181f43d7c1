"""Each distinct kernel takes seconds to compile, so tests share a few dtypes and epilogues. Sizes are free."""

import pytest

import torch_tunedops as tt
from tests.emulator.fixture import emulating
from tests.ops.matmul.kernels import available
from torch_tunedops.library.registry import dispatcher_for

HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)
OPS = ("matmul", "linear", "linear_backward")

emulated = emulating(*OPS)


@pytest.fixture(params=["pointers", "descriptors", "split", HOPPER])
def tiled(request, device):
    """The kernels that take any number of rows."""
    return available(request.param, device)


@pytest.fixture(params=["pointers", "descriptors", "split", "thin", HOPPER])
def kernel(request, device):
    return available(request.param, device)


@pytest.fixture
def hopper(device):
    return available("hopper", device)


@pytest.fixture
def short_parts(monkeypatch):
    """Let the Hopper kernel split a last wave along a K of only a few steps."""
    monkeypatch.setattr("torch_tunedops.ops.matmul.hopper.implementation._SHORTEST_PART", 256)


@pytest.fixture
def ours_only():
    with tt.settings(tune="off", native="never"):
        yield


@pytest.fixture
def cold(tmp_path):
    """Ops that have seen no call, with an empty cache. Yields the cache's folder."""
    dispatchers = [dispatcher_for(op) for op in OPS]
    for dispatcher in dispatchers:
        dispatcher.forget()
    with tt.settings(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
    for dispatcher in dispatchers:
        dispatcher.forget()
