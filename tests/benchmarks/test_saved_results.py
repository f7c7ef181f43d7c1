import pytest

from benchmarks.attention import command as attention
from benchmarks.fused import command as fused
from benchmarks.results import RESULTS
from benchmarks.step import command as step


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
