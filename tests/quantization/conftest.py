import pytest

import torch_tunedops as tt
from torch_tunedops.quantization import selection


@pytest.fixture(autouse=True)
def pytorchs_kernels():
    """These tests are about the layer. The op's kernels have their own, and are slow in the interpreter."""
    with tt.settings(native="always"):
        yield


@pytest.fixture
def any_width(monkeypatch):
    """Let the tiny models' linears count as large."""
    monkeypatch.setattr(selection, "NARROWEST", 1)


@pytest.fixture(params=["fp8", "int8"])
def precision(request):
    return request.param
