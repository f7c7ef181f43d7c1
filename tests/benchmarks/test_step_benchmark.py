"""The step benchmark's own code, on a miniature."""

import json

import pytest
import torch.nn.functional as F

from benchmarks.runner import Options
from benchmarks.step import cases, race, targets, worker
from benchmarks.step.command import main
from benchmarks.timing import Effort
from torch_tunedops.ops.attention.native import pytorch_sdpa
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


def test_a_contender_that_fails_after_its_timing_meets_no_target():
    row = {"name": cases.FLUX.name, "contenders": {"tuned": {"speedup": 2.0, "failure": "save failed"}}}
    assert targets.judge({"sections": {"step": {"rows": [row]}}})[0].met is False


@pytest.mark.parametrize(
    ("name", "figure", "missed"),
    [
        ("tuned", {"speedup": 1.09}, "Wan 1.3B at least 1.10x"),
        ("patched", {"speedup": 1.05}, "1.06x eager"),
        ("tuned", {"error_ratio": float("nan")}, "error"),
        ("patched", {"memory_ratio": 1.06}, "peak memory"),
    ],
)
def test_each_target_can_be_missed(name, figure, missed):
    good = {"speedup": 1.2, "error_ratio": 1.0, "memory_ratio": 1.0}
    rows = [{"name": case.name, "contenders": {"tuned": dict(good), "patched": dict(good)}} for case in cases.STEPS]
    results = {"sections": {"step": {"rows": rows}}}
    assert all(verdict.met for verdict in targets.judge(results))
    rows[cases.STEPS.index(cases.WAN)]["contenders"][name] |= figure
    (verdict,) = (verdict for verdict in targets.judge(results) if not verdict.met)
    assert missed in verdict.target


def test_steps_in_pairs_are_timed_without_and_with_the_patch(tmp_path, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(search, "exclusive", search.exclusive)  # A contender replaces both for its process.
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    contender = worker.Contender(cases.WAN, "patched", "cpu", True, str(tmp_path / "lock"))
    monkeypatch.setattr(worker, "ms_per_run", lambda *_: 4 if F.scaled_dot_product_attention is pytorch_sdpa else 2)
    try:
        assert contender.pairs(3) == [2, 2, 2]
        assert F.scaled_dot_product_attention is not pytorch_sdpa
    finally:
        contender._patch.remove()
