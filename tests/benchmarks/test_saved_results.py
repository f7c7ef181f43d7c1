import pytest

from benchmarks import results as store
from benchmarks.attention import command as attention
from benchmarks.eight_bit import command as eight_bit
from benchmarks.fused import command as fused
from benchmarks.pipeline import command as pipeline
from benchmarks.results import RESULTS
from benchmarks.step import command as step
from benchmarks.tolerance import command as tolerance


@pytest.mark.parametrize(
    ("command", "name", "texts"),
    [
        (attention, "h200", ["Geometric mean", "the mask costs", "the same", "Cost beside SDPA"]),
        (fused, "h200-fused", ["Geometric mean", "(PyTorch's)"]),
        (step, "h200-step", ["Wan 1.3B", "hopper_fp8"]),
        (step, "h200-step-others", ["forward and backward"]),
        (step, "h200-step-host", ["SDXL by block", "in pairs"]),
        (step, "h200-step-first", ["26.2 / 4.1 / 18.5"]),
        (pipeline, "h200-pipeline", ["Wan 1.3B, 4 steps", "HunyuanVideo"]),
        (tolerance, "h200-tolerance", ["32257 tokens", "Nothing to skip"]),
        (eight_bit, "h100-80gb-hbm3-eight-bit", ["Qwen-Image", "Against torchao"]),
        (fused, "h100-80gb-hbm3-fused", ["Geometric mean", "Long sums"]),
    ],
)
def test_published_results_hold_no_details_and_can_be_shown(command, name, texts, tmp_path, capsys):
    text = (RESULTS / f"nvidia-{name}.json").read_text()
    assert [name for name in command.REPORT.details if f'"{name}":' in text] == []
    (tmp_path / "copy.json").write_text(text)  # Beside the original, the docs' chart would be drawn again.
    assert command.main(["--report", str(tmp_path / "copy.json")]) == 0
    printed = capsys.readouterr().out
    assert [text for text in texts if text not in printed] == []


def test_only_a_published_file_loses_its_details(tmp_path, monkeypatch):
    def results(**details):
        return {
            "environment": {},
            "sections": {"plain": {"rows": [{"contenders": {"ours": {"us": 1 / 3, **details}}}]}},
        }

    monkeypatch.setattr(store, "RESULTS", tmp_path / "results")
    for path, expected in [(tmp_path / "own.json", results(config=1)), (store.default_path("GPU"), results())]:
        store.save(results(config=1), path, details=["config"])
        assert store.load(path) == expected


@pytest.mark.parametrize(("command", "suffix"), [(attention, "-step"), (fused, ""), (step, "-autotune")])
def test_another_benchmarks_results_are_refused(command, suffix, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(["--report", str(RESULTS / f"nvidia-h200{suffix}.json")])
    assert "comes from another benchmark" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["[]", "{}", "{"])
def test_any_other_file_is_refused(text, tmp_path, capsys):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        step.main(["--report", str(tmp_path / "other.json")])
    assert "other.json" in capsys.readouterr().err
