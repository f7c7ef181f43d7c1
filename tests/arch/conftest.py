import shutil

import pytest

from torch_tunedops.arch import tables


@pytest.fixture
def data(monkeypatch, tmp_path):
    """A copy of the shipped tables, which a test may change before it first reads them."""
    folder = shutil.copytree(tables.DATA, tmp_path / "data")
    monkeypatch.setattr(tables, "DATA", folder)
    return folder
