import pytest
import torch

import torch_tunedops as tt
from tests.ops.vector.oracle import EXPRESSIONS


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(0)
        yield


@pytest.fixture(autouse=True)
def untuned():
    with tt.settings(tune="off"):
        yield


@pytest.fixture(params=EXPRESSIONS)
def op(request):
    return request.param
