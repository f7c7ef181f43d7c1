"""The code that measures accuracy on trained weights, with a small random model in their place."""

import json
import math

import pytest
import torch

from benchmarks.results import RESULTS
from benchmarks.trained import command, subjects
from benchmarks.trained.report import LABELS
from torch_tunedops.ops.scaled_linear import op


def stand_in(name):
    x = torch.randn(2, 5, 128)

    def run(model):
        return model(x.to(model[0].bias)).float()

    return subjects.Subject(torch.nn.Sequential(torch.nn.Linear(128, 256)), "noise", run, subjects.judge_features)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    def run():
        status = command.main(["--output", str(tmp_path / "results.json")])
        return status, *json.loads((tmp_path / "results.json").read_text())["sections"]["trained"]["rows"]

    monkeypatch.setattr(command, "SUBJECTS", {"stand-in": stand_in})
    return run


def test_both_libraries_round_both_factors(measure):
    status, row = measure()
    errors = {name: entry["relative_l2"] for name, entry in row["contenders"].items()}
    assert (status, row["linears"], list(errors)) == (0, 1, list(LABELS))
    assert errors["float32"] == 0 < errors["bf16"] < errors["int8"] < 0.03 < errors["fp8"] < 0.045
    assert all(errors[name] == pytest.approx(errors[f"torchao-{name}"], rel=0.2) for name in ("fp8", "int8"))


def test_a_device_that_rounds_only_the_weight_gives_no_figures(measure, monkeypatch):
    monkeypatch.setattr(op, "rounds_input", lambda *_: False)
    status, row = measure()
    assert status == 1 and "no input was rounded" in row["failure"]


def test_the_figures_of_known_results():
    even, uneven = torch.tensor([[[0.5, 0.5]], [[0.25, 0.75]]]).log()
    expected = {"perplexity": 4, "divergence": math.log(4 / 3) / 2, "same_token": 0}
    assert subjects.judge_predictions(uneven, even, torch.tensor([0])) == pytest.approx(expected)
    images = torch.tensor([0.1, 0.01]).view(2, 1, 1, 1).expand(2, 3, 4, 4)
    assert subjects.judge_images(images, 0 * images) == pytest.approx({"mean_psnr": 30, "worst_psnr": 20})


def test_the_published_results_can_be_shown(capsys):
    assert command.main(["--report", str(RESULTS / "cpu-interpreter-trained.json")]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in subjects.SUBJECTS) and "FAILED" not in printed
