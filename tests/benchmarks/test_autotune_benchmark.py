import json

import pytest

from benchmarks.autotune import command, worker
from benchmarks.autotune.cases import CASES


def test_a_smoke_run_prints_the_targets_and_saves_both_tuners(tmp_path, capsys):
    assert command.main(["--smoke", "--kernels", "add", "--output", str(tmp_path / "results.json")]) == 0
    row = json.loads((tmp_path / "results.json").read_text())["sections"]["autotune"]["kernels"]["add"]
    assert row["ours"]["configs"] == row["triton"]["configs"] == 2
    assert all(row[tuner]["microseconds"] > 0 and row[tuner]["error"] == 0 for tuner in ("ours", "triton"))
    assert "met    add: a right result, from a search" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["softmax", "matmul"])
def test_the_other_kernels_are_right(name, device):
    assert worker.tune(CASES[name](device, True), "ours", device, True)["error"] < command.ERROR


def test_a_missed_target_is_called_one():
    ours = {"label": "add", "configs": 2, "winner": {}, "gain": None, "error": 0.0, "source": "search"}
    row = {
        "ours": ours | {"cold_seconds": 1.0, "microseconds": 103.0},
        "triton": {"winner": {}, "cold_seconds": 4.0, "microseconds": 100.0},
    }
    assert [line.split()[0] for line in command.report({"add": row}).splitlines()[-3:]] == ["met", "MISSED", "met"]
