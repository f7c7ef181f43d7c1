import pytest

import torch_tunedops as tt


@pytest.fixture(autouse=True)
def no_search():
    with tt.settings(tune="off"):
        yield
