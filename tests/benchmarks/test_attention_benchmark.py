"""The benchmark's own code, on miniature shapes."""

import json
import re
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import torch_tunedops as tt
from benchmarks import results as store
from benchmarks.attention import block_mask, cases, masking, precision, search, sections, sparse_cases, speed, training
from benchmarks.attention.command import main
from benchmarks.attention.contenders import CONTENDERS, Contender
from benchmarks.attention.report import REPORT
from benchmarks.timing import Effort, Runnable, race
from torch_tunedops.ops.attention import table_shapes
from torch_tunedops.ops.attention.quantised import tunable as quantised

SMOKE_CALLS = {
    "headline": ["FLUX.1", "PixArt cross"],
    "mask": ["Qwen"],
    "wild": ["FLUX.1"],
    "host": ["Tiny"],
    "memory": ["tokens"],
    "hunyuan": ["Hunyuan"],
    "square": ["Hunyuan"],
    "search": ["FLUX.1"],
    "other": ["CLIP"],
    "unseen": ["Hunyuan-DiT"],
    "efforts": ["FLUX.1"],
    "training": ["FLUX.1"],
    "growth": ["Length 4096"],
    "kinds": ["Causal, batch 2"],
    "flex": ["Packed causal", "Two-sided window"],
    "blocks": ["uneven"],
    "precision": ["FLUX.1"],
    "packed": ["Eight"],
}


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """Every section, on one call of each kind that the benchmark treats differently."""
    output = tmp_path_factory.mktemp("benchmark") / "results.json"
    for name in sections.NAMES:
        # Searches take most of the time. "search" and "efforts" choose their own mode.
        with tt.settings(tune="quick" if name in ("headline", "memory") else "off"):
            assert main(["--smoke", "--sections", name, "--only", *SMOKE_CALLS[name], "--output", str(output)]) == 0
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
    for section in ("headline", "mask", "wild", "other", "unseen", "hunyuan", "square", "training", "kinds", "flex"):
        for row in rows(smoke, section).values():
            assert all(0 < entry["error"]["relative_l2"] < 0.01 for entry in row["contenders"].values())


def test_block_masks_are_timed_against_the_dense_call(smoke):
    (entries,) = (row["contenders"] for row in rows(smoke, "blocks").values())
    assert list(entries) == ["unmasked", "flex", "ours", "int8", "fp8"]
    assert all(0 < entry["error"]["relative_l2"] < 0.06 for entry in entries.values())
    assert entries["ours"]["speedup"] == pytest.approx(entries["unmasked"]["us"] / entries["ours"]["us"])


@pytest.mark.parametrize("section", ["headline", "mask", "unseen", "training", "flex", "precision"])
def test_figures_are_shown_as_shares_of_the_matmul_rate(smoke, section):
    body = store.load(smoke)["sections"][section]
    row = body["rows"][0]
    assert row["matmul_tflops"] > 0
    row["matmul_tflops"] = row["contenders"]["int8" if section == "precision" else "ours"]["tflops"] / 0.37
    assert " 37% " in REPORT.section(section, body)


def test_packed_sequences_are_timed_in_each_precision(smoke, device):
    entries = rows(smoke, "packed")["Eight sequences, packed"]["contenders"]
    assert list(entries) == ["sdpa", "default", "int8", "fp8"]
    assert all(entry["us"] > 0 and entry["error"]["cosine"] > 0.998 for entry in entries.values())
    assert device != "cpu" or entries["int8"]["implementation"] == "portable_int8"


def test_the_mask_is_timed_against_the_same_call_without_it(device, monkeypatch):
    masks = set()

    def spy(**arguments):
        masks.add(arguments["attn_mask"] is not None)
        return CONTENDERS["sdpa"].function(**arguments)

    monkeypatch.setitem(CONTENDERS, "ours", Contender(spy, nullcontext))
    entries = masking.measure(cases.QWEN.miniature(), device, effort=Effort(1, 0, 0))["contenders"]
    assert masks == {True, False}
    assert entries["ours"]["speedup"] == pytest.approx(entries["unmasked"]["us"] / entries["ours"]["us"])


def test_no_unseen_shape_was_tuned_on():
    probes = [probe[:5] for *_, probes in (*table_shapes.ENTRIES, *table_shapes.BACKWARD_ENTRIES) for probe in probes]
    seen = {*probes, *(case.shape for case in (*cases.HEADLINE, *cases.OTHER, *cases.KINDS))}
    assert cases.FLUX.shape in probes
    assert [case.name for case in cases.UNSEEN if case.shape in seen] == []


def test_the_fastest_8_bit_candidate_is_forced(device, monkeypatch):
    monkeypatch.setattr(quantised, "SHORTEST", 0)
    case = replace(cases.FLUX, shape=(1, 1, 40, 40, 64))
    row = precision.measure(case, device, effort=Effort(1, 0, 0))
    candidates = [entry for entry in row["candidates"] if "int8" in entry["name"] and "us" in entry]
    forced = row["contenders"]["forced int8"]
    assert len(candidates) > 1
    assert forced["config"] == min(candidates, key=lambda entry: entry["us"])["config"]
    assert "int8" in forced["implementation"] and forced["source"] == "explicit"
    assert 0.999 < forced["error"]["cosine"] < row["contenders"]["sdpa"]["error"]["cosine"]
    assert ("forced fp8" in row["contenders"]) == any("fp8" in entry["name"] for entry in row["candidates"])


@pytest.mark.parametrize(
    ("kernel", "remark"),
    [
        ("hopper_fp8", ""),
        ("hopper_int8", "(ran in int8)"),
        ("hopper", "(stayed exact)"),
        ("native", "(stayed exact, PyTorch's)"),
    ],
)
def test_the_report_says_when_the_search_chose_another_precision(smoke, kernel, remark):
    body = store.load(smoke)["sections"]["precision"]
    body["rows"][0]["contenders"]["fp8"] |= {"implementation": kernel, "speedup": 77.0}
    assert re.search(r"77\.00x([^|]*)", REPORT.section("precision", body))[1].strip() == remark


@pytest.mark.parametrize("case", sparse_cases.FORWARD, ids=lambda case: case.name)
def test_sparse_calls_count_only_the_keys_in_sight(case):
    case = case.miniature()
    batch, heads, tokens, _, head_dim = case.shape
    seen = block_mask.mask_mod(case, "cpu")(None, None, torch.arange(tokens)[:, None], torch.arange(tokens))
    assert case.flops == 4 * batch * heads * head_dim * seen.sum()


def test_flex_and_growth_run_on_our_kernels(smoke):
    flex = rows(smoke, "flex")
    entries = flex["Packed causal sequences, forward"]["contenders"]
    assert entries["ours"]["speedup"] == pytest.approx(entries["flex"]["us"] / entries["ours"]["us"])
    for entry in (flex["Two-sided window, trained"]["contenders"]["ours"], *rows(smoke, "growth").values()):
        assert [kernel["implementation"] != "native" for kernel in entry["kernels"]] == [True, True]


@pytest.mark.parametrize("tokens", [768, 700])
@pytest.mark.parametrize("case", sparse_cases.FORWARD, ids=lambda case: case.name)
def test_block_masks_are_those_that_pytorch_builds(case, tokens):
    window = tuple(min(side, 300) for side in case.window)
    rule = block_mask.mask_mod(replace(case, window=window, lengths=case.lengths and (90, 430, tokens - 520)), "cpu")
    found, expected = block_mask.build(rule, tokens, "cpu"), create_block_mask(rule, None, None, tokens, tokens, "cpu")
    assert found.full_kv_num_blocks.any()
    for ours, theirs in zip(found.as_tuple(), expected.as_tuple(), strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, check_stride=True)
        else:
            assert ours == theirs


@pytest.mark.parametrize("case", [*cases.OTHER_TRAINING[2:], *cases.DROPOUT], ids=lambda case: case.name)
def test_training_passes_masks_and_dropout_on(case, device, monkeypatch):
    seen = []

    def spy(*tensors, **options):
        seen.append((options["attn_mask"] is not None, options["dropout_p"]))
        return CONTENDERS["sdpa"].function(*tensors, **options)

    for name in ("ours", "default"):
        monkeypatch.setitem(CONTENDERS, name, Contender(spy, nullcontext))
    entries = training.measure(case.miniature(), device, effort=Effort(1, 0, 0))["contenders"]
    assert set(seen) == {(case.mask is not None, case.dropout)}
    assert list(entries) == ["sdpa", "ours", "default"]
    assert "error" not in entries["ours"] if case.dropout else entries["ours"]["error"]["relative_l2"] < 0.01


def test_only_can_pick_each_row_singly():
    trained = (*cases.TRAINING, *cases.OTHER_TRAINING, *cases.DROPOUT, *cases.GROWTH)
    names = [case.name.lower() for case in (*trained, *cases.KINDS, *sparse_cases.FORWARD, *sparse_cases.TRAINED)]
    assert [name for name in names if sum(name in other for other in names) > 1] == []


def test_searches_start_from_an_empty_cache_and_a_second_process_does_not(smoke):
    assert [row["source"] for row in rows(smoke, "memory").values()] == ["search"] * 3
    sources = [(row["cold"]["source"], row["second_process"]["source"]) for row in rows(smoke, "search").values()]
    assert sources == [("search", "cache")] * 4


def test_a_quick_search_is_compared_with_an_exhaustive_one(smoke):
    row = rows(smoke, "efforts")["FLUX.1"]
    quick, best = row["contenders"].values()
    assert quick["source"] == best["source"] == "search"
    assert row["same_winner"] == all(quick[field] == best[field] for field in ("implementation", "config"))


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
    assert printed.count("\n## ") == len(sections.NAMES)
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

    wan = next(case for case in cases.KINDS if case.one_projection).arguments("cpu")
    assert {wan[name].stride() for name in ("query", "key", "value")} == {(7188480, 7188480, 1152, 1)}

    qwen = cases.QWEN._padding_mask("cpu")
    assert qwen.shape == (2, 1, 1, 6946)
    assert qwen[0].all()
    assert (~qwen[1, 0, 0]).nonzero().flatten().tolist() == list(range(11, 57))

    pixart = by_name["PixArt cross"]._padding_mask("cpu")
    assert (pixart.stride(), pixart.dtype) == ((4800, 300, 300, 1), torch.float16)
    assert pixart.unique().tolist() == [-10000, 0]


@pytest.mark.parametrize(
    "case", [*cases.HEADLINE, *cases.OTHER, *cases.UNSEEN, *cases.KINDS], ids=lambda case: case.name
)
def test_every_case_is_a_valid_call(case, device):
    row = speed.measure(case.miniature(), device, names=["sdpa"], effort=Effort(1, 0, 0))
    assert row["contenders"]["sdpa"]["error"]["relative_l2"] < 0.01


def test_race_reports_microseconds_per_call():
    samples = race({"nap": Runnable(lambda: time.sleep(0.002), nullcontext)}, Effort(3, 4, 10), "cpu")["nap"]
    assert len(samples) == 3
    assert 2000 <= min(samples) < 200_000
