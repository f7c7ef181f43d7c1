"""The fused benchmark's own code, on miniature shapes."""

import json
from contextlib import nullcontext

import pytest
import torch

from benchmarks.fused import cases, contenders, precompile, sections, speed
from benchmarks.fused.accuracy import SampledReference
from benchmarks.fused.command import main
from benchmarks.fused.expressions import EXPRESSIONS
from benchmarks.fused.report import REPORT
from benchmarks.timing import Effort, Runnable


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """Every section, on a call of each kind that the benchmark treats differently."""
    output = tmp_path_factory.mktemp("benchmark") / "results.json"
    only = ["flux 4096x3072x3072", "sdxl 8192x640x640, transposed", "640 wide", "and modulate", "All-zero rows"]
    assert main(["--smoke", "--only", *only, "--output", str(output)]) == 0
    return output


def rows(path, section):
    return {row["name"]: row for row in json.loads(path.read_text())["sections"][section]["rows"]}


def test_every_contender_is_timed_and_checked(smoke):
    geglu = rows(smoke, "epilogues")["SDXL GEGLU, 640 wide"]["contenders"]
    assert list(geglu) == list(contenders.LABELS)
    assert geglu["ours"]["speedup"] == pytest.approx(geglu["compile"]["us"] / geglu["ours"]["us"])
    for section in ("plain", "recorded", "epilogues", "vector", "training"):
        for row in rows(smoke, section).values():
            assert all(0 < entry["error"]["relative_l2"] < 0.02 for entry in row["contenders"].values()), row
            assert not contenders.is_pytorchs(row["contenders"]["ours"]["kernels"][0])


def test_8_bit_products_run_on_our_kernel_and_are_checked(smoke):
    products = rows(smoke, "scaled")
    assert [row["dtype"] for row in products.values()] == ["fp8", "int8"]
    for row in products.values():
        assert all(entry["error"]["relative_l2"] < 0.01 for entry in row["contenders"].values()), row
        assert not contenders.is_pytorchs(row["contenders"]["ours"]["kernels"][0])
    assert len(cases.eight_bit()) == 12


def test_8_bit_errors_leave_out_and_count_what_is_not_finite(smoke):
    for row in rows(smoke, "scaled-error").values():
        assert all(0.002 < entry["error"]["relative_l2"] < 0.06 for entry in row["contenders"].values()), row
        assert row["contenders"]["ours"]["not_finite"] == 0


def test_subtiling_forces_each_count_or_says_why_not(smoke):
    for name, row in rows(smoke, "subtiling").items():
        assert "us" in row["contenders"]["portable 2"]
        for start in row["starts"]:
            for count in (1, 2, 4):
                entry = row["contenders"][f"{start} {count}"]
                if "refused" not in entry:
                    (kernel,) = entry["kernels"]
                    assert (kernel["source"], kernel["config"]["subtiles"]) == ("explicit", count)
                    assert "inference" in name or kernel["config"]["saved_subtiles"] == count


def test_the_report_comes_from_the_file_alone(smoke, capsys):
    assert main(["--report", str(smoke)]) == 0
    assert capsys.readouterr().out.count("\n## ") == len(sections.NAMES)


def test_a_failing_row_is_recorded_and_the_sample_is_stated(tmp_path, monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise RuntimeError("out of order")

    monkeypatch.setattr(speed, "measure", broken)
    output = tmp_path / "results.json"
    assert main(["--smoke", "--sections", "recorded", "--every", "50", "--output", str(output)]) == 1
    assert list(rows(output, "recorded")) == [case.name for case in cases.recorded()[::50]]
    printed = capsys.readouterr().out
    assert "one in 50 of the" in printed
    assert printed.count("FAILED") == len(cases.recorded()[::50])


def test_one_config_is_timed_once_and_a_failing_contender_spares_the_rest(monkeypatch):
    def broken():
        raise RuntimeError("out of order")

    arguments = (torch.ones(2, 4), torch.ones(2, 4), 1.0)
    good = Runnable(lambda: EXPRESSIONS["add"](*arguments), nullcontext)
    monkeypatch.setattr(contenders, "traced", lambda call: (call(), [kernel("portable")]))
    runnables = {"compile": Runnable(broken, nullcontext), "ours": good, "default": good}
    entries = speed.compare(runnables, SampledReference("add", arguments), Effort(2, 0, 0), "cpu")
    assert "out of order" in entries["compile"]["failure"]
    assert entries["default"] == entries["ours"] | {"same_as": "ours"}


def test_precompiling_covers_the_chosen_calls_and_measures_nothing(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(precompile, "run", lambda jobs, processes, options: not asked.extend(jobs))
    assert main(["--smoke", "--precompile", "--only", "SwiGLU", "Gated residual", "--skip-max-autotune"]) == 0
    assert asked == [("FLUX.2 SwiGLU", "compile"), ("Gated residual", "compile")]
    assert capsys.readouterr().out == ""


def test_the_linears_are_distinct_and_keep_their_strides():
    linears = [*cases.plain(), *cases.recorded()]
    assert len({case.name for case in linears}) == len(linears)
    by_name = {case.name: case for case in linears}
    assert by_name["sd35-large 8192x2432x2432, strided"].input.strides == (10771328, 2432, 1)
    assert by_name["sdxl 8192x640x640, transposed"].miniature().arguments("cpu")[0].stride() == (256, 1, 16)


def test_floors_count_each_tensor_once_and_a_group_norms_input_twice():
    assert [round(case.floor_bytes / 4.3e6) for case in cases.VECTOR] == [47, 70, 57, 187, 187]


@pytest.mark.parametrize("case", cases.MEMORY, ids=lambda case: case.name)
def test_the_sampled_reference_tells_right_from_wrong(case):
    arguments = case.miniature().arguments("cpu")
    reference, output = SampledReference(case.op, arguments), EXPRESSIONS[case.op](*arguments)
    assert reference.error(output).relative_l2 < 0.01
    assert reference.error(output.roll(1, 1)).relative_l2 > 0.1


@pytest.mark.parametrize("case", cases.TRAINING, ids=lambda case: case.name)
def test_the_sampled_gradient_is_that_of_the_whole_call(case):
    x, *rest = case.miniature().arguments("cpu")
    output = EXPRESSIONS[case.op](leaf := x.clone().requires_grad_(), *rest)
    upstream = torch.randn_like(output)
    (gradient,) = torch.autograd.grad(output, leaf, upstream)
    assert SampledReference(case.op, (x, *rest), upstream).error(gradient).relative_l2 < 0.02


def kernel(implementation):
    return {"op": "op", "implementation": implementation, "config": {}, "reason": None}


def test_a_win_of_pytorchs_kernel_is_printed_as_its_own(smoke):
    body = json.loads(smoke.read_text())["sections"]["plain"]
    body["rows"][0]["contenders"]["default"] |= {"kernels": [kernel("cublaslt")], "speedup": 77.0}
    assert "77.00x (PyTorch's)" in REPORT.section("plain", body)
