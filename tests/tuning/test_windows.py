"""Windows: the cache under its rules, which mocks impose, and a Triton that has no cuobjdump."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from tests.subprocesses import run_compiling
from tests.tuning.fake_op import B
from tests.tuning.test_cache import SAMPLE_ENTRY, SAMPLE_IDENTITY
from torch_tunedops.tuning import cache, documents, inventory, transfer


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    for module in (cache, documents):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.delattr(os, "sched_getaffinity")


def busy(monkeypatch, owner, name, times):
    """Refuse as if another process had every JSON file open. Returns the refusals that are left."""
    operation, left = getattr(owner, name), [PermissionError(13, "The file is in use")] * times

    def refusing(*args, **kwargs):
        if left and any(str(x).endswith(".json") for x in args):
            raise left.pop()
        return operation(*args, **kwargs)

    monkeypatch.setattr(owner, name, refusing)
    return left


def test_a_winner_is_saved_and_read_once_its_file_is_free(op, monkeypatch):
    replacing = busy(monkeypatch, os, "replace", 3)
    assert op.choice() == (B, "search")
    op.dispatcher.forget()
    opening = busy(monkeypatch, os, "open", 3)
    assert op.choice() == (B, "cache")
    assert not replacing and not opening


def test_a_file_that_stays_open_costs_only_the_saving(op, monkeypatch, cache_dir):
    monkeypatch.setattr(documents, "BUSY_TIMEOUT", 0.03)
    busy(monkeypatch, os, "replace", 1000)
    with pytest.warns(RuntimeWarning, match="cannot save winners"):
        assert op.choice()[0] == B
    assert not list(cache_dir.rglob("*.tmp"))


def test_import_export_and_clear_wait_too(monkeypatch, cache_dir, tmp_path):
    left = busy(monkeypatch, os, "replace", 2)
    assert transfer.install(cache_dir, [(SAMPLE_IDENTITY, SAMPLE_ENTRY)]).added == 1 and not left
    left = busy(monkeypatch, os, "replace", 2)
    documents.replace(tmp_path / "export.json", b"new")
    assert (tmp_path / "export.json").read_bytes() == b"new" and not left
    left = busy(monkeypatch, Path, "unlink", 2)
    assert inventory.clear(cache_dir) == 1 and not left and not inventory.scan(cache_dir).entries


def test_writers_exclude_each_other(cache_dir):
    with cache.writing(cache_dir, 0) as alone, pytest.raises(cache.LockTimeout), cache.writing(cache_dir, 0):
        pass
    assert alone


@pytest.mark.parametrize("name", ["aux", "CON", "nul", "com1", "lpt9", "f.<locals>.g", 'a:b|c?*"\\', "x. ", "k" * 300])
def test_file_names_are_legal(name):
    root = PureWindowsPath(r"C:\Users\someone\AppData\Local\torch_tunedops\Cache")
    path = cache.entry_path(root, replace(SAMPLE_IDENTITY, op=name))
    folder = path.parent.name
    assert path.parents[2] == root and not set(folder) & set('<>:"/\\|?*. ')
    assert folder.upper() not in ("AUX", "CON", "NUL", "COM1", "LPT9")
    assert len(str(path.with_suffix(f".{'0' * 32}.tmp"))) < 260


def test_spills_are_read_without_cuobjdump_and_agree_with_it():
    for small, large in json.loads(run_compiling("tests.tuning.read_spills", 86, 120)):
        assert small == [0, 0] and large[0] == large[1] > 0
