"""The nodes inside ComfyUI, which is no package. COMFYUI names a copy, whose requirements must be installed."""

import json
import os

import pytest

from tests.subprocesses import run_module

pytestmark = pytest.mark.skipif("COMFYUI" not in os.environ, reason="COMFYUI names no copy of ComfyUI")


def run(module, *arguments):
    env = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TUNEDOPS_TUNE": "off"}
    printed = run_module(f"tests.integrations.{module}", os.environ["COMFYUI"], *arguments, env=env)
    return json.loads(printed.splitlines()[-1])


def test_a_sampler_runs_on_our_kernels():
    found = run("in_comfyui")
    assert found["plain"]["kernels"] == {}
    assert found["exact"]["kernels"] == found["registered"]["kernels"] == {"portable": 4}
    assert found["int8"]["kernels"] == {"portable_int8": 4}
    assert found["exact"]["error"] == found["registered"]["error"] < 0.02 and found["int8"]["error"] < 0.05


@pytest.mark.parametrize(("family", "graphs"), [("flux", 2), ("wan", 2), ("unet", 3)])
def test_blocks_share_graphs_which_serve_every_step_and_later_size(family, graphs):
    found = run("optimize_in_comfyui", "sizes", family)
    runs = [found[name] for name in ("first", "again", "second", "third")]
    assert [x["graphs"] for x in runs] == [graphs, 0, graphs, 0]
    assert all(x["error"] < 0.004 and {"flash_attn", "linear", "layer_norm"} <= x["ops"].keys() for x in runs)
    assert (found["other branch"]["ops"], found["other branch"]["error"]) == ({}, 0)
    assert found["freed"]


@pytest.mark.parametrize("weights", ["bf16", "fp8", "fp8_fast", "scaled", "scaled_fast"])
def test_loras_and_offloading_keep_their_results(weights):
    found = run("optimize_in_comfyui", "weights", weights)
    rounds_inputs = weights.endswith("fast")
    tolerance = 0.01 if rounds_inputs else 0.003
    assert found.pop("lora's effect")["error"] > 2 * tolerance
    assert all(x["error"] < tolerance and x["ops"]["flash_attn"] == 10 for x in found.values())
    (line,) = found.pop("offloaded")["log"]
    assert "patched in each call" in line
    assert all(("scaled_linear" if rounds_inputs else "linear") in x["ops"] for x in found.values())
    assert (found["alone"]["graphs"], found["lora after"]["graphs"]) == (2, 0)


def test_the_widgets():
    found = run("optimize_in_comfyui", "widgets")
    assert [x["graphs"] for x in found.values()] == [2, 2, 0]
    assert found["int8"]["attention"] == found["uncompiled"]["attention"] == {"portable_int8": 10}
    assert all(x["error"] < 0.01 and x["ops"]["flash_attn"] == 10 for x in found.values())


def test_other_nodes_keep_their_effect():
    found = run("optimize_in_comfyui", "neighbours")
    for name, reason in ("patched", "the patch attn1"), ("compiled", "another node compiles"):
        assert found[name]["error"] < found["patch's effect"]["error"] / 5
        assert found[name]["graphs"] == 0 and found[name]["ops"]["flash_attn"] and reason in found[name]["log"][-1]
    assert found["patched late"]["error"] < found["patch's effect"]["error"] / 5
