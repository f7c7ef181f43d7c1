import json

import pytest

from benchmarks.tolerance.command import main
from tests.integrations.test_transformers_pretrained import why_unavailable
from tests.ops.attention.quantised.captures import DINOV2
from tests.ops.attention.skipping.conftest import short  # noqa: F401


def test_each_tolerance_is_timed_and_its_error_found(tmp_path, capsys):
    if reason := why_unavailable(DINOV2):
        pytest.skip(reason)
    output = tmp_path / "results.json"
    assert main(["--smoke", "--only", "32257", "Wan", "--output", str(output)]) == 0
    captured, noise = (body["rows"][0]["contenders"] for body in json.loads(output.read_text())["sections"].values())
    dense, sparse = captured["exact, 0"], captured["exact, 0.2"]
    assert sparse["speedup"] == pytest.approx(dense["us"] / sparse["us"])
    assert (
        sparse["density"] < dense["density"] == 1 and dense["worst"] < sparse["worst"] < 0.2 and sparse["within"] == 1
    )
    assert noise["exact, 0.05"]["density"] == 1 and "Heads within" in capsys.readouterr().out
