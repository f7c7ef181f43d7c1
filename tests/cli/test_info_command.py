import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.tuning.samples import CALLS, WINNERS
from torch_tunedops.arch import Arch
from torch_tunedops.cli import info


def report(tunedops, *arguments):
    lines = (line.partition(":") for line in tunedops("info", *arguments).out.splitlines())
    return {label: value.strip() for label, _, value in lines}


def test_it_shows_versions_and_settings_and_creates_nothing(tunedops, root, monkeypatch):
    monkeypatch.setenv("TUNEDOPS_TUNE", "OFF")
    monkeypatch.setenv("TUNEDOPS_MISSES_FILE", str(CALLS))
    shown = report(tunedops)
    assert (shown["torch"], shown["Triton"], shown["Cache"]) == (torch.__version__, triton.__version__, str(root))
    assert "tune=off" in shown["Settings"] and "(2 calls)" in shown["Misses"]
    assert not root.exists()


def test_it_counts_entries_and_reports_an_unusable_cache(tunedops, root):
    tunedops("cache", "import", WINNERS)
    next(root.rglob("*.json")).write_text("")
    assert report(tunedops)["Entries"] == "0 usable here, 2 for other GPUs, releases or code, 1 damaged"
    assert "not a folder" in report(tunedops, "--cache-dir", WINNERS)["Entries"]


@pytest.mark.parametrize(
    ("capability", "label", "text"),
    [(90, "Table", "sm90 (rows: "), (87, "Table", "borrowed for sm87"), (61, "Kernels", "goes to PyTorch")],
)
def test_it_names_the_gpus_and_their_table(tunedops, monkeypatch, capability, label, text):
    arch = Arch(f"sm{capability}", "Some GPU", 10, 99 * 1024, GPUTarget("cuda", capability, 32))
    monkeypatch.setattr(info, "devices", lambda: ["first", "second"])
    monkeypatch.setattr(info, "detect", lambda device: arch)
    monkeypatch.setattr("torch_tunedops.arch.probe.obstacle", lambda name, target: None)
    shown = report(tunedops)
    assert shown["GPU"] == f"2 x Some GPU (sm{capability}, 10 processors, 99 KiB of shared memory)"
    assert text in shown[label]
