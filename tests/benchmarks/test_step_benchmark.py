"""The step benchmark's own code, on a miniature."""

import json

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from benchmarks.runner import Options
from benchmarks.step import cases, race, worker
from benchmarks.step.command import main
from benchmarks.timing import Effort
from torch_tunedops import _settings
from torch_tunedops._compat.pytorch import pytorch_sdpa
from torch_tunedops.tuning import search


def test_contenders_are_timed_checked_and_started_twice(tmp_path, capsys):
    output = tmp_path / "results.json"
    assert main(["--smoke", "--only", "FLUX", "--contenders", "eager", "patched", "--output", str(output)]) == 0
    (row,) = json.loads(output.read_text())["sections"]["step"]["rows"]
    eager, patched = row["contenders"].values()
    assert (eager["our_calls"], patched["our_calls"] | patched["native_calls"]) == ({}, {"flash_attn": 3})
    assert patched["speedup"] == pytest.approx(eager["us"] / patched["us"])
    assert 0 < patched["error"] < 2 * eager["error"] < 0.01
    assert patched["cold_start_s"] > 0 and patched["warm_start_s"] > 0
    printed = capsys.readouterr().out
    assert main(["--report", str(output)]) == 0
    assert capsys.readouterr().out == printed


def test_a_contender_that_does_not_start_is_reported(device):
    plan = race.Plan(["eager"], together=False, timeout=0.01, profile=False)
    (row,) = race.rows([cases.WAN], Options(device, Effort(1, 0, 0), smoke=True), plan)
    assert row["contenders"]["eager"]["failure"].startswith("start took over")


@pytest.mark.parametrize(("flags", "models"), [([], ["wan"]), (["--fp8-everywhere"], [x.model for x in cases.STEPS])])
def test_only_wan_runs_fp8_unasked(flags, models, monkeypatch):
    chosen = []

    def rows(calls, options, plan):
        chosen.extend(case.model for case in calls if cases.FP8 in set(case.contenders) & set(plan.contenders))
        yield {"name": "none", "model": "", "contenders": {}}

    monkeypatch.setattr(race, "rows", rows)
    assert main(["--smoke", "--others", *flags]) == 0
    assert chosen == models


@pytest.fixture
def contender_for(tmp_path, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(search, "exclusive", search.exclusive)  # A contender replaces both for its process.
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    monkeypatch.setattr(_settings, "_explicit", {})  # The fp8 one also sets the process's default precision.
    monkeypatch.setattr(_settings, "_version", object())
    return lambda case, name, device="cpu": worker.Contender(case, name, device, True, str(tmp_path / "lock"))


def test_the_fp8_contender_uses_our_backend_and_records_its_attention(contender_for, device, monkeypatch):
    backends = []
    monkeypatch.setattr(torch, "compile", lambda model, backend, **_: backends.append(backend) or model)
    contender = contender_for(cases.SD35, cases.FP8, device)
    with tt.settings(tune="off"), tt.patch_sdpa():  # In place of the backend, which is slow to compile.
        assert _settings.current().attention_precision == "fp8"
        kernels = contender.start()["attention_kernels"]
    assert backends == ["tuned"]
    assert kernels == {"portable_int8": 2} if device == "cpu" else kernels.total() == 2


def test_steps_in_pairs_are_timed_without_and_with_the_patch(contender_for, monkeypatch):
    contender = contender_for(cases.WAN, "patched")
    monkeypatch.setattr(worker, "ms_per_run", lambda *_: 4 if F.scaled_dot_product_attention is pytorch_sdpa else 2)
    try:
        assert contender.pairs(3) == [2, 2, 2]
        assert F.scaled_dot_product_attention is not pytorch_sdpa
    finally:
        contender._patch.remove()
