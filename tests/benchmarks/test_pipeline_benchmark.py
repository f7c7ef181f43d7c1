"""The pipeline benchmark's own code, on miniatures. Its workers run in this process, which spares their imports."""

import json
import logging

import pytest

import torch_tunedops as tt
from benchmarks.pipeline import cases, race, worker
from benchmarks.pipeline.command import main
from torch_tunedops.tuning import search


class Here:
    def __init__(self, module, request, folder, threads, variables):
        folder.mkdir(parents=True)
        self._worker = worker.Contender(**request, lock=str(folder / "lock"))

    def ask(self, method, *args, timeout=None):
        with tt.settings(native="always"):
            return json.loads(json.dumps(getattr(self._worker, method)(*args)))

    def close(self):
        self._worker = None


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, caplog):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(search, "exclusive", search.exclusive)  # A contender replaces these for its process.
    monkeypatch.setattr(search, "EFFORTS", dict(search.EFFORTS))
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    caplog.set_level(logging.WARNING, "torch_tunedops")
    monkeypatch.setattr(worker.gc, "freeze", lambda: None)
    monkeypatch.setattr(worker.gc, "collect", lambda: None)
    monkeypatch.setattr(race, "Process", Here)


def test_pipelines_and_vaes_are_timed_compared_and_drawn(tmp_path, capsys):
    output, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    chosen = ["--only", "FLUX", "Wan, fp32", "--contenders", "eager", "uncompiled"]
    assert main(["--smoke", *chosen, "--output", str(output)]) == 0
    rows = [row for section in json.loads(output.read_text())["sections"].values() for row in section["rows"]]
    assert [row["name"] for row in rows] == ["FLUX.1, 4 steps", "FLUX.1, 28 steps", "Wan, fp32"]
    for row, calls in zip(rows, [*[{"flash_attn": 5}] * 2, {"flash_attn": 2, "conv_epilogue": 54}], strict=True):
        eager, ours = row["contenders"].values()
        assert ours["speedups"] == {"eager": pytest.approx(eager["us"] / ours["us"])}
        assert eager["error"] == 0 <= ours["error"] < 0.05
        assert (eager["native_calls"], ours["native_calls"]) == ({}, calls)
    printed = capsys.readouterr().out
    assert main(["--report", str(output), "--chart", str(chart)]) == 0
    assert capsys.readouterr().out == printed and "FLUX.1, 28 steps" in chart.read_text()


def test_every_part_is_compiled_once_before_it_is_timed():
    for case in (case for section in cases.CASES.values() for case in section):
        for name in set(cases.LABELS) - {"eager"}:
            parts = sorted(filter(None, (race._part(case, name, wave) for wave in range(2))))
            assert parts == (["denoiser", "vae"] if case.model else ["vae"])
