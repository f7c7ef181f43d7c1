"""Architectures that have no file, or a damaged one."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from tests.arch.gpus import gpu
from tests.ops.attention.cross_compile import task_for
from torch_tunedops._settings import current, settings
from torch_tunedops.arch import load, lookup, probe
from torch_tunedops.tuning import selector
from torch_tunedops.tuning.contract import NATIVE
from torch_tunedops.tuning.progress import forget_warnings

DONORS = {
    "gfx908": "gfx942",
    "gfx1102": "gfx1151",
    "gfx1150": "gfx1151",
    "gfx1200": "gfx1151",
    "sm87": "sm86",
    "sm91": "sm89",
    "sm103": "sm100",
    "sm121": "sm120",
}


@pytest.fixture
def compiles(monkeypatch):
    """Stand in for a Triton that compiles for everything, and list what it was asked about."""
    asked = []
    monkeypatch.setattr(probe, "obstacle", lambda name, target: asked.append(name))
    return asked


@pytest.fixture
def trials(monkeypatch):
    """Run the real probe afresh, and list the processes that it starts."""
    started, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: started.append(command) or run(command, **options)
    )
    probe.obstacle.cache_clear()
    yield started
    probe.obstacle.cache_clear()


@pytest.fixture
def choose(monkeypatch):
    """List an attention call's choices on `arch`, with nothing in the cache, and the warnings that it gave."""
    forget_warnings()

    def choose(arch, dim=64, op="flash_attn", native="race"):
        monkeypatch.setattr(selector, "detect", lambda device: arch)
        chooser = selector.Selector(op, lambda known: None)
        with warnings.catch_warnings(record=True) as given, settings(native=native):
            warnings.simplefilter("always")
            found = list(chooser.choices(SimpleNamespace(entry=None), task_for(arch, dim), current()))
        return found, [str(warning.message) for warning in given]

    return choose


@pytest.mark.parametrize(("name", "donor"), DONORS.items())
def test_a_relative_lends_its_rows_with_one_warning(compiles, choose, name, donor):
    arch = gpu(name)
    assert (arch.donor, arch.has_matrix_units, arch.has_wgmma) == (donor, True, False)
    assert (arch.has_tma, arch.has_mfma) == (gpu(donor).has_tma, gpu(donor).has_mfma)
    own, given = choose(gpu(donor))
    assert (own[0][1], given) == ("table", [])
    borrowed, given = choose(arch)
    assert borrowed == [(config, "donor" if source == "table" else source) for config, source in own]
    assert given == [f"torch_tunedops: {name} has no table of its own, so it borrows that of {donor}"]
    assert choose(arch, dim=128)[1] == []


def test_an_op_with_no_rows_borrows_nothing_and_costs_no_probe(compiles, choose):
    found, given = choose(gpu("gfx1150"), op="a_users_kernel")
    assert ({source for _, source in found}, given, compiles) == ({"default"}, [], [])


def test_under_never_our_rows_serve(choose):
    assert choose(gpu("sm80"))[0][0] == (NATIVE, "table")
    config, source = choose(gpu("sm80"), native="never")[0][0]
    assert (config.implementation, source) == ("portable", "table")


@pytest.mark.parametrize("name", ["sm70", "sm75", "gfx906", "gfx90c", "gfx1030", "gfx1250", "gfx1300"])
def test_without_matrix_units_nothing_is_borrowed_or_compiled(compiles, name):
    arch = gpu(name)
    assert (arch.has_matrix_units, arch.donor, lookup(arch, "flash_attn", {}), compiles) == (False, None, [], [])
    assert arch.obstacle == f"{name} has no matrix units that our kernels can use"


@pytest.mark.parametrize("name", ["gfx940", "sm990"])
def test_a_target_that_triton_refuses_is_tried_once(trials, name):
    arch = gpu(name)
    assert (arch.has_matrix_units, arch.donor, lookup(arch, "flash_attn", {})) == (False, None, [])
    assert arch.obstacle.endswith(f"cannot compile for {name}")
    assert len(trials) == 1


@pytest.mark.parametrize("name", ["gfx1150", "sm87"])
def test_a_target_that_triton_takes_may_borrow(trials, name):
    assert (gpu(name).obstacle, gpu(name).donor, len(trials)) == (None, DONORS[name], 1)


def test_the_probe_refuses_a_target_without_matrix_instructions(trials):
    """Triton 3.6 compiles a product for it out of scalar instructions, and 3.9 does not compile one."""
    reason = probe.obstacle("gfx1030", gpu("gfx1030").target)
    assert reason.endswith(("emits no matrix instructions for gfx1030", "cannot compile for gfx1030"))


@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (sys, "frozen", True, "no Python executable"),
        (sys, "executable", "no-such-python", "FileNotFoundError"),
        (probe, "TIMEOUT", 0.001, "TimeoutExpired"),
    ],
)
def test_a_probe_that_cannot_run_sends_calls_to_pytorch(trials, monkeypatch, module, name, value, reason):
    monkeypatch.setattr(module, name, value, raising=False)
    assert reason in gpu("gfx1150").obstacle


def test_a_new_gpu_is_one_file(data, compiles, choose):
    (data / "gfx1300.json").write_text('{"format": 1, "extends": "gfx1201", "facts": {"family": "next"}}')
    arch = gpu("gfx1300")
    found, given = choose(arch, native="never")
    assert (arch.has_matrix_units, arch.facts.family, found[0][1], given, compiles) == (True, "next", "table", [], [])


@pytest.mark.parametrize(("name", "damaged"), [("sm90", "sm90"), ("gfx1150", "gfx1151"), ("sm87", "sm86")])
def test_a_damaged_file_warns_once_and_is_read_again(data, compiles, choose, name, damaged):
    path, arch = data / f"{damaged}.json", gpu(name)
    text = path.read_text()
    path.write_text(text.replace('"origin"', '"orign"'))
    assert (arch.has_matrix_units, arch.donor, arch.facts) == (True, None, None)
    found, (warning,) = choose(arch)
    assert {source for _, source in found} == {"default"} and len(found) > 1
    assert f"{damaged}.json" in warning and "not 'orign'" in warning
    assert choose(arch) == (found, [])
    path.write_text(text)
    assert arch.facts == load(damaged).facts
    assert lookup(arch, "flash_attn", {"kind": "fp32", "native": "any"})
