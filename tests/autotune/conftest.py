import dataclasses

import pytest

import torch_tunedops as tt
from torch_tunedops.tuning import progress, search


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and searches that spend next to no time on timing."""
    brief = dataclasses.replace(search.EFFORTS["quick"], sweep=0.001, turn=0.003)
    monkeypatch.setitem(search.EFFORTS, "quick", brief)
    progress.forget_warnings()
    with tt.settings(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
