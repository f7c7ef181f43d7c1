import importlib

import pytest

import torch_tunedops as tt


@pytest.fixture
def flash_attn():
    with tt.patch_flash_attn():
        yield importlib.import_module("flash_attn")


@pytest.fixture
def sageattention():
    with tt.patch_sageattention():
        yield importlib.import_module("sageattention")


@pytest.fixture
def calls():
    """The test's trace. A call that would go to PyTorch raises."""
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        yield calls
