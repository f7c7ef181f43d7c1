"""The benchmark's own code, on miniature shapes."""

import json
import time
from contextlib import nullcontext

import pytest
import torch

from benchmarks import results as store
from benchmarks.attention import cases, search, sections, speed, targets
from benchmarks.attention.command import main
from benchmarks.attention.contenders import CONTENDERS, Contender
from benchmarks.timing import Effort, Runnable, race


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """Every section, on one call of each kind that the benchmark treats differently."""
    output = tmp_path_factory.mktemp("benchmark") / "results.json"
    only = ["FLUX.1", "PixArt cross", "CLIP", "tokens", "Hunyuan", "Tiny"]
    assert main(["--smoke", "--sections", *sections.NAMES, "--only", *only, "--output", str(output)]) == 0
    return output


def rows(path, section):
    return {row["name"]: row for row in json.loads(path.read_text())["sections"][section]["rows"]}


def test_every_contender_is_timed_and_checked(smoke):
    headline = rows(smoke, "headline")
    flux = headline["FLUX.1"]["contenders"]
    assert list(flux) == ["sdpa", "flash2", "ours", "default"]
    assert "flash2" not in headline["PixArt cross"]["contenders"]
    assert flux["ours"]["implementation"] in {"hopper", "portable"}
    assert flux["ours"]["speedup"] == pytest.approx(flux["sdpa"]["us"] / flux["ours"]["us"])
    for section in ("headline", "wild", "other", "hunyuan", "training"):
        for row in rows(smoke, section).values():
            assert all(0 < entry["error"]["relative_l2"] < 0.01 for entry in row["contenders"].values())


def test_searches_start_from_an_empty_cache_and_a_second_process_does_not(smoke):
    assert [row["source"] for row in rows(smoke, "memory").values()] == ["search"] * 3
    sources = [(row["cold"]["source"], row["second_process"]["source"]) for row in rows(smoke, "search").values()]
    assert sources == [("search", "cache")] * 4


def test_host_time_covers_our_kernel_and_the_off_switch(smoke):
    entries = rows(smoke, "host")["Tiny"]["contenders"]
    native = [entry["implementation"] == "native" for name, entry in entries.items() if name != "sdpa"]
    assert native == [False, False, True, True]
    assert entries["sdpa"]["cost"] == 1


def test_report_and_chart_come_from_the_file_alone(smoke, tmp_path, capsys):
    chart = tmp_path / "chart.svg"
    assert main(["--report", str(smoke), "--chart", str(chart)]) == 0
    speedup = f"{rows(smoke, 'headline')['FLUX.1']['contenders']['ours']['speedup']:.2f}x"
    printed = capsys.readouterr().out
    assert speedup in printed
    assert printed.count("\n## ") == len(sections.NAMES) + 1
    assert speedup in chart.read_text()


def test_failures_are_recorded_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise RuntimeError("out of order")

    monkeypatch.setattr(search, "_new_process", broken)
    monkeypatch.setattr(sections.memory, "measure", broken)
    monkeypatch.setitem(CONTENDERS, "ours", Contender(broken, nullcontext))
    output = tmp_path / "results.json"
    argv = ["--smoke", "--sections", "search", "memory", "wild", "--only", "4096", "FLUX", "--output", str(output)]
    assert main(argv) == 1
    assert capsys.readouterr().out.count("FAILED") == 3
    assert rows(output, "wild")["FLUX.1"]["contenders"]["default"]["us"] > 0


def test_a_file_keeps_its_sections_only_for_the_same_environment(tmp_path):
    path = tmp_path / "results.json"
    store.save({"environment": {"torch": "2.11"}, "sections": {"host": {}}}, path)
    assert store.resume(path, {"torch": "2.11"})["sections"] == {"host": {}}
    assert store.resume(path, {"torch": "2.12"})["sections"] == {}


def test_a_filter_that_matches_nothing_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--smoke", "--only", "GPT"])
    assert "no call's name has any of: GPT" in capsys.readouterr().err


def test_cases_have_their_models_strides_and_masks():
    by_name = {case.name: case for case in cases.HEADLINE}
    cogvideox = by_name["CogVideoX"].miniature().arguments("cpu")
    assert [cogvideox[name].is_contiguous() for name in ("query", "key", "value")] == [True, True, False]

    qwen = cases.QWEN._padding_mask("cpu")
    assert qwen.shape == (2, 1, 1, 6946)
    assert qwen[0].all()
    assert (~qwen[1, 0, 0]).nonzero().flatten().tolist() == list(range(11, 57))

    pixart = by_name["PixArt cross"]._padding_mask("cpu")
    assert (pixart.stride(), pixart.dtype) == ((4800, 300, 300, 1), torch.float16)
    assert pixart.unique().tolist() == [-10000, 0]


@pytest.mark.parametrize("case", [*cases.HEADLINE, *cases.OTHER], ids=lambda case: case.name)
def test_every_case_is_a_valid_call(case, device):
    row = speed.measure(case.miniature(), device, names=["sdpa"], effort=Effort(1, 0, 0))
    assert row["contenders"]["sdpa"]["error"]["relative_l2"] < 0.01


def test_race_reports_microseconds_per_call():
    samples = race({"nap": Runnable(lambda: time.sleep(0.002), nullcontext)}, Effort(3, 4, 10), "cpu")["nap"]
    assert len(samples) == 3
    assert 2000 <= min(samples) < 200_000


def headline(speedups, error=1e-3):
    def entry(speedup, error):
        return {"speedup": speedup, "error": {"relative_l2": error}}

    contenders = [{"sdpa": entry(1, 1e-3), "ours": entry(s, error), "default": entry(s, error)} for s in speedups]
    found = [{"name": case.name, "contenders": c} for case, c in zip(cases.HEADLINE, contenders, strict=False)]
    return {"sections": {"headline": {"rows": found}}}


def memory(mebibytes):
    found = [
        {"name": case.name, "shape": case.shape, "source": "search", "warm_bytes": m * 2**20, "search_bytes": 0}
        for case, m in zip(cases.MEMORY, mebibytes, strict=True)
    ]
    return {"sections": {"memory": {"rows": found}}}


@pytest.mark.parametrize(
    ("results", "target", "met"),
    [
        (headline([1.11] * 12), "geometric mean", True),
        (headline([1.11] * 11 + [0.9]), "geometric mean", False),
        (headline([1.5] * 11), "geometric mean", None),
        (headline([1.5] * 11 + [0.98]), "no headline call below", True),
        (headline([1.5] * 11 + [0.97]), "no headline call below", False),
        (headline([1] * 12, error=1.9e-3), "Headline calls: error", True),
        (headline([1] * 12, error=2.1e-3), "Headline calls: error", False),
        (headline([1] * 12, error=float("inf")), "Headline calls: error", False),
        (memory([2, 8, 32]), "warm call grows", True),
        (memory([2, 32, 512]), "warm call grows", False),
    ],
)
def test_targets_are_judged_on_all_their_calls(results, target, met):
    (verdict,) = (verdict for verdict in targets.judge(results) if target in verdict.target)
    assert verdict.met is met
