import pytest

import torch_tunedops as tt
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.skipping import op, programs


@pytest.fixture(autouse=True)
def short(monkeypatch, device):
    """The interpreter takes long over each program, so there the samples and the chunks are few too."""
    monkeypatch.setattr(op, "SHORTEST", 200)
    monkeypatch.setattr(op, "LEAST_FLOPS", 0)
    if device == "cpu":
        monkeypatch.setattr(programs, "SAMPLES", 64)
        monkeypatch.setattr(programs, "CHUNKS", 2)
    dispatcher.forget()
    with tt.settings(tune="off"):
        yield
    dispatcher.forget()
