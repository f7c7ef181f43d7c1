import builtins
import contextvars
import errno
import fcntl
import json
import os
from pathlib import Path

import platformdirs
import pytest
import torch
import triton

from tests.tuning.fake_op import B
from torch_tunedops import _settings
from torch_tunedops._settings import settings
from torch_tunedops.arch import Arch, detection
from torch_tunedops.tuning import cache
from torch_tunedops.tuning.contract import Config

SAMPLE_CACHE = Path(__file__).parent / "sample_cache"
SAMPLE_IDENTITY = cache.Identity(
    op="sample",
    key=(("causal", False), ("dtype", "bfloat16"), ("length", 4096)),
    gpu="NVIDIA H100 80GB HBM3",
    arch="sm90",
    processors=132,
    torch="2.11.0",
    triton="3.6.0",
    fingerprint="0123456789abcdef",
)
SAMPLE_ENTRY = cache.Entry(
    Config.of("kernel", block=64, order="rows", persistent=True), "quick", 100.0, 125.5, False, 110.0
)


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_an_entry_of_format_1_opens():
    """Users keep their caches. If this fails, raise `cache.FORMAT`; never regenerate the sample."""
    assert cache.read(SAMPLE_CACHE, SAMPLE_IDENTITY) == SAMPLE_ENTRY


def test_a_new_entry_has_the_samples_form(tmp_path):
    cache.write(tmp_path, SAMPLE_IDENTITY, SAMPLE_ENTRY)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert json.loads(path.read_text()) == json.loads((SAMPLE_CACHE / path.relative_to(tmp_path)).read_text())


def changed(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "binary": lambda data: b"\xff\x00\x80" * 9,
    "list": lambda data: b"[]",
    "null": lambda data: b"null",
    "no fields": lambda data: b"{}",
    "deep": lambda data: b"[" * 50_000,
    "huge": lambda data: data + b" " * cache.MAX_BYTES,
    "format": changed(format=2),
    "another key's": changed(identity={"op": "fake"}),
    "implementation": changed(implementation=["kernel"]),
    "native as ours": changed(implementation="native", config={}),
    "config": changed(config=[2]),
    "option": changed(config={"block": 2.0}),
    "unaccepted": changed(config={"block": 99}),
    "tune": changed(tune="off"),
    "time": changed(microseconds=float("nan")),
    "vast time": changed(microseconds=10**400),
    "native time": changed(native_microseconds="1"),
    "verdict": changed(native_wins="no"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(op, cache_dir, damage):
    op()
    (path,) = cache_dir.rglob("*.json")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for source in ("search", "cache"):
        op.dispatcher.forget()
        assert op.choice() == (B, source)


def test_a_pipe_in_an_entrys_place_blocks_nothing(op, cache_dir):
    op()
    (path,) = cache_dir.rglob("*.json")
    path.unlink()
    os.mkfifo(path)
    op.dispatcher.forget()
    assert op.choice() == (B, "search")


def test_an_entry_saved_on_windows_opens(op, cache_dir):
    op()
    (path,) = cache_dir.rglob("*.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    op.dispatcher.forget()
    assert op.choice() == (B, "cache")


@pytest.mark.parametrize("change", ["gpu", "name", "processors", "torch", "triton", "source"])
def test_a_stale_entry_is_a_miss_and_is_kept(op, monkeypatch, cache_dir, change):
    arch = {"name": "sm90", "gpu": "H100", "processors": 132, "shared_memory": 0, "target": None}
    monkeypatch.setattr(detection, "_without_kernels", lambda kind: Arch(**arch))
    op()
    op.dispatcher.forget()
    if change in arch:
        arch[change] *= 2
    elif change == "source":
        op.fingerprint = "edited"
    else:
        monkeypatch.setattr({"torch": torch, "triton": triton}[change], "__version__", "0.1")
    assert op().source == "search"
    assert len(list(cache_dir.rglob("*.json"))) == 2


@pytest.mark.parametrize("trouble", ["under a file", "full", "no home"])
def test_an_unusable_folder_costs_one_warning_and_no_second_search(op, monkeypatch, tmp_path, cache_dir, trouble):
    with monkeypatch.context() as patch:
        if trouble == "under a file":
            cache_dir.touch()
        elif trouble == "full":
            patch.setattr(Path, "write_bytes", failing(errno.ENOSPC))
        else:
            patch.setattr(_settings, "_blocks", contextvars.ContextVar("no blocks", default=()))
            patch.setattr(_settings, "_version", object())
            patch.delenv("TUNEDOPS_CACHE_DIR", raising=False)
            patch.setattr(platformdirs, "user_cache_path", lambda *args, **kwargs: Path("~/.cache"))
        with pytest.warns(RuntimeWarning, match="TUNEDOPS_CACHE_DIR") as caught:
            assert op.choice() == op.choice(100) == (B, "search")
            for values in ({"native": "never"}, {"tune": "off"}, {}):
                with settings(**values):
                    assert op.choice() == op.choice(7) == (B, "cache")
    assert (len(caught), op.searches) == (1, 2)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.filterwarnings("ignore:.*cannot save winners")
@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOLCK], ids=errno.errorcode.get)
@pytest.mark.parametrize("name", ["builtins.open", "os.open", "os.replace", "fcntl.flock"])
def test_nfs_errors_fail_no_call_and_leave_only_valid_files(op, monkeypatch, cache_dir, name, code):
    op(100)
    op.dispatcher.forget()
    module, function = name.split(".")
    with monkeypatch.context() as patch:
        patch.setattr({"builtins": builtins, "os": os, "fcntl": fcntl}[module], function, failing(code))
        choices = [op.choice(length) for length in (8, 100)]
    assert [config for config, _ in choices] == [B, B]
    assert not list(cache_dir.rglob("*.tmp"))
    op.dispatcher.forget()
    assert op.choice(100) == (B, "cache")
    assert op.choice(8) == (B, "search" if name == "os.replace" else "cache")
