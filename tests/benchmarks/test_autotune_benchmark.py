import json

import pytest

from benchmarks.autotune import command, worker
from benchmarks.autotune.cases import CASES


def test_a_smoke_run_prints_and_saves_both_tuners(tmp_path, capsys):
    assert command.main(["--smoke", "--kernels", "add", "--output", str(tmp_path / "results.json")]) == 0
    row = json.loads((tmp_path / "results.json").read_text())["sections"]["autotune"]["kernels"]["add"]
    assert row["ours"]["configs"] == row["triton"]["configs"] == 2
    assert all(row[tuner]["microseconds"] > 0 and row[tuner]["error"] == 0 for tuner in ("ours", "triton"))
    assert row["ours"]["source"] == "search"
    assert f"{row['ours']['microseconds']:.1f}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["softmax", "matmul"])
def test_the_other_kernels_are_right(name, device):
    assert worker.tune(CASES[name](device, True), "ours", device, True)["error"] < 0.01
