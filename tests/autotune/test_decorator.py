"""`max_autotune` as a stand-in for `triton.autotune`: its arguments, keys and cache."""

import json
import logging

import pytest
import torch
import triton
import triton.language as tl

import torch_tunedops as tt
from tests.autotune import kernel
from tests.autotune.kernel import blocks, tuned
from torch_tunedops.tuning import timing


def double(tuner, device, n=100, dtype=torch.float32, **keywords):
    x = torch.randn(n, device=device, dtype=dtype)
    out = torch.empty_like(x)
    with tt.trace() as calls:
        tuner[blocks(n)](x, out, n, **keywords)
    assert torch.equal(out, 2 * x)
    (call,) = calls
    return call


def test_the_winner_and_its_gain_reach_a_new_process(device):
    first, second = tuned(kernel.double), tuned(kernel.double)
    assert first.best_config is None and first.gain is None
    searched = double(first, device)
    assert (searched.op, searched.implementation, searched.source) == ("double", "double", "search")
    assert searched.config == first.best_config.all_kwargs()
    assert double(first, device).source == double(second, device).source == "cache"
    assert second.best_config == first.best_config
    assert second.gain == first.gain > 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel_type": "matrix"}, ValueError, "'vector', 'cube', 'mix'"),
        ({"num_wraps": [4]}, ValueError, "num_stages, num_warps"),
        ({"num_warps": [3]}, ValueError, "1, 2, 4, 8, 16, 32"),
        ({"configs": [triton.Config({}, num_warps=3)]}, ValueError, "1, 2, 4, 8, 16, 32"),
        ({"configs": [{"BLOCK": 32}]}, TypeError, "triton.Config"),
        ({"key": ["size"]}, ValueError, "x, out, n"),
        ({"restore_value": ["y"]}, ValueError, "restore_value"),
        ({"prune_configs_by": {"early_prune": print}}, ValueError, "early_config_prune"),
        ({"prune_configs_by": {"top_k": 1.5}}, ValueError, "top_k"),
        ({"reference": 3}, TypeError, "reference"),
    ],
)
def test_a_bad_argument_is_refused_at_decoration(arguments, error, message):
    with pytest.raises(error, match=message):
        tt.max_autotune(**{"configs": [], "key": [], **arguments})(kernel.double)


def test_it_must_sit_on_a_triton_kernel():
    for wrong in (lambda x: x, tuned(kernel.double)):
        with pytest.raises(TypeError, match="directly above"):
            tuned(wrong)


def test_timer_arguments_are_not_dropped_silently(caplog):
    with caplog.at_level(logging.WARNING, "torch_tunedops"):
        tuned(kernel.double, do_bench=print, rep=5)
    assert "does not use rep, do_bench" in caplog.text


def test_a_call_cannot_pass_what_is_tuned(device):
    with pytest.raises(ValueError, match="tunes BLOCK"):
        double(tuned(kernel.double), device, BLOCK=32)


def test_a_bad_call_raises_and_the_next_one_still_tunes(device):
    tuner, x = tuned(kernel.double), torch.ones(100, device=device)
    with pytest.warns(RuntimeWarning, match="untuned"), pytest.raises(KeyError, match="BLOK"):
        tuner[lambda meta: (meta["BLOK"],)](x, x.clone(), 100)
    assert double(tuner, device).source == "search"


@pytest.mark.parametrize("setting", [{"tune": "off"}, {"native": "always"}])
def test_without_tuning_the_first_config_that_compiles_runs(device, cache, setting):
    tuner = tuned(kernel.double, [{"BLOCK": 32, "BUG": kernel.REFUSES}, {"BLOCK": 64}, {"BLOCK": 128}])
    with tt.settings(**setting):
        call = double(tuner, device)
    assert (call.source, call.config["BLOCK"], tuner.gain) == ("default", 64, None)
    assert not list(cache.rglob("*.json"))
    assert double(tuner, device).source == "search"


def test_a_kernel_that_never_compiles_raises_tritons_error(device):
    tuner = tuned(kernel.double, [{"BLOCK": block, "BUG": kernel.REFUSES} for block in (32, 64)])
    with pytest.warns(RuntimeWarning, match="untuned"), pytest.raises(triton.TritonError):
        double(tuner, device)


def test_a_call_during_capture_leaves_the_search_to_a_later_one(device, monkeypatch):
    tuner = tuned(kernel.double)
    with monkeypatch.context() as patch:
        patch.setattr(timing, "capturing", lambda device: True)
        assert double(tuner, device).source == "default"
    assert double(tuner, device).source == "search"


@pytest.mark.gpu
def test_a_first_call_can_be_captured(cache):
    tuner, x = tuned(kernel.increment), torch.zeros(100, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuner[blocks(100)](x, 100)
    graph.replay()
    graph.replay()
    assert x.tolist() == [2] * 100
    assert not list(cache.rglob("*.json"))


def test_lengths_share_a_winner_only_if_the_blocks_treat_them_alike(device):
    tuner = tuned(kernel.double)
    sources = [double(tuner, device, n).source for n in (100, 101, 127, 96, 128, 129)]
    assert sources == ["search", "cache", "cache", "search", "search", "search"]
    assert double(tuner, device, 100, torch.float16).source == "search"


def test_constexpr_keys_are_exact(device):
    tuner = tuned(kernel.double, key=["BUG"])
    assert [double(tuner, device, BUG=value).source for value in (5, 6, 5)] == ["search", "search", "cache"]


def test_a_winner_never_serves_a_call_that_prunes_it(device):
    def prune(configs, named_args, **kwargs):
        return [config for config in configs if (config.kwargs["BLOCK"] > 64) == (named_args["n"] > 110)]

    configs = [{"BLOCK": block} for block in (32, 64, 128, 256)]
    tuner = tuned(kernel.double, configs, prune_configs_by={"early_config_prune": prune})
    assert [double(tuner, device, n).config["BLOCK"] > 64 for n in (101, 111, 103)] == [False, True, False]


def test_pruning_may_edit_the_configs_it_is_given(device):
    def prune(configs, named_args, **kwargs):
        for config in configs:
            config.kwargs["BLOCK"] *= 8
        return configs

    tuner = tuned(kernel.double, prune_configs_by={"early_config_prune": prune})
    assert double(tuner, device).config["BLOCK"] in (256, 512)
    assert [config.kwargs["BLOCK"] for config in tuner.configs] == [32, 64]


def test_the_performance_model_picks_what_is_timed(device):
    pruning = {"perf_model": lambda BLOCK, n, **rest: n / BLOCK, "top_k": 1}
    assert double(tuned(kernel.double, prune_configs_by=pruning), device).config["BLOCK"] == 64


def test_a_cached_config_from_outside_the_space_is_not_launched(device, cache):
    double(tuned(kernel.double), device)
    (path,) = cache.rglob("*.json")
    entry = json.loads(path.read_text())
    entry["config"]["BUG"] = kernel.HALF
    path.write_text(json.dumps(entry))
    assert double(tuned(kernel.double), device).source == "search"


def test_another_space_is_a_miss(device):
    double(tuned(kernel.double), device)
    assert double(tuned(kernel.double, [{"BLOCK": 64}, {"BLOCK": 32}]), device).source == "search"


def test_values_that_json_lacks_survive_the_cache(device):
    configs = [{"BLOCK": 32, "WIDE": tl.float64, "SHAPE": (2, 3)}, {"BLOCK": 64, "WIDE": tl.float32, "SHAPE": None}]
    x = torch.randn(100, device=device)
    for source in ("search", "cache"):
        tuner, out = tuned(kernel.scale, configs), torch.empty_like(x)
        with tt.trace() as calls:
            tuner[blocks(100)]((x, out), 4.0, n=100, bias=None)
        assert calls[0].source == source
        assert tuner.best_config.kwargs in configs
        assert torch.equal(out, 4 * x)


def test_heuristics_go_below_or_above(device):
    below = tuned(triton.heuristics({"BUG": lambda args: args["BLOCK"]})(kernel.double))
    above = triton.heuristics({"BUG": lambda args: args["n"]})(tuned(kernel.double))
    assert double(below, device).source == double(above, device).source == "search"


def test_warmup_compiles_each_config_and_runs_none(device):
    x = torch.zeros(100, device=device)
    assert len(tuned(kernel.increment).warmup(x, 100, grid=(1,))) == 2
    assert not x.any()
