"""The search that a first call starts, as a user of the op sees it."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import Call, assert_right, holes, random_call, same_bits
from torch_tunedops.ops.attention.op import FLASH_ATTN, dispatcher
from torch_tunedops.ops.attention.samples import shrink
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.tuning.contract import WrongAnswer

flash_attn = torch.ops.tuned.flash_attn


def python(code, **variables):
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def traced(call):
    with tt.trace() as calls:
        out = call.through(flash_attn)
    (record,) = calls
    return out, record


def generators():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_available() else [])]


def test_a_cold_call_behaves_as_a_warm_one(cold):
    call = random_call(mask=holes(1, 72))
    inputs, states = [x.clone() for x in call[:4]], generators()
    first, searched = traced(call)
    second, recalled = traced(call)
    assert (searched.source, recalled.source) == ("search", "cache")
    assert (searched.implementation, searched.config) == (recalled.implementation, recalled.config)
    assert same_bits(first, second)
    assert all(map(same_bits, [*call[:4], *generators()], inputs + states))
    assert_right(first, call)


def test_a_search_does_not_depend_on_the_callers_numbers_or_modes(cold, device):
    with torch.inference_mode(), torch.autocast(device, torch.float16), torch.device("meta"):
        with torch.device("cpu"):
            call = random_call().map(lambda x: x * math.nan)
        assert traced(call)[1].source == "search"
    assert len(list(cold.rglob("*.json"))) == 1


def test_a_second_process_finds_the_winner_and_a_warm_call_reads_no_file(cold):
    out, first = traced(random_call())
    code = """
import json, sys, torch_tunedops as tt
from tests.ops.attention.oracle import random_call
call, touched = random_call(), []
with tt.trace() as calls:
    call.through(tt.scaled_dot_product_attention)
sys.addaudithook(lambda event, args: (event == "open" or event.startswith("os.")) and touched.append(str(args)))
out = call.through(tt.scaled_dot_product_attention)
print(json.dumps([calls[0].source, calls[0].implementation, calls[0].config, touched, out.tolist()]))
"""
    assert python(code, TUNEDOPS_CACHE_DIR=str(cold)) == ["cache", first.implementation, first.config, [], out.tolist()]


def test_importing_touches_no_gpu_and_no_file(tmp_path):
    code = """
import json, sys, torch, triton
touched = []
def watch(event, args):
    if event in ("open", "os.mkdir") and (sys.argv[1] in str(args[0]) or str(args[0]).endswith(".json")):
        touched.append(str(args[0]))
sys.addaudithook(watch)
import torch_tunedops
print(json.dumps([torch.cuda.is_initialized(), touched, hasattr(torch.ops.tuned, "flash_attn")]))
""".replace("sys.argv[1]", repr(str(tmp_path)))
    folders = {name: str(tmp_path / name) for name in ("HOME", "TUNEDOPS_CACHE_DIR", "TRITON_CACHE_DIR")}
    assert python(code, TRITON_INTERPRET="0", **folders) == [False, [], True]
    assert not list(tmp_path.iterdir())


def without_storage(device, batch, heads, q_len, kv_len, key_heads=None, **rest):
    row = torch.empty(64, dtype=torch.float16, device=device)
    k = row.expand(batch, key_heads or heads, kv_len, 64)
    return FLASH_ATTN.task(*Call(row.expand(batch, heads, q_len, 64), k, k, gqa=key_heads is not None, **rest))


def test_200_lengths_share_a_few_keys_and_one_list_of_kernels(device):
    tasks = [without_storage(device, 1, 8, n, n) for n in (round(1024 * 64 ** (i / 199)) for i in range(200))]
    assert len({tuple(task.key().items()) for task in tasks}) <= 7
    assert len({tuple(task.candidates(False)) for task in tasks}) == 1


def test_different_kinds_of_work_have_different_keys():
    call = random_call(lead=(1, 2))
    kinds = [call, call._replace(causal=True), call.map(torch.Tensor.bfloat16), call._replace(v=call.v[..., :32])]
    kinds += [call._replace(mask=mask) for mask in (holes(1, 72), holes(40, 72), holes(1, 72).half())]
    kinds += [call._replace(k=call.k[:, :1], gqa=True), call._replace(k=call.k.mT.contiguous().mT)]
    assert len({tuple(FLASH_ATTN.task(*kind).key().items()) for kind in kinds}) == len(kinds)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(1, 24, 119056, 119056), (65536, 8, 16, 16), (1, 1, 2**29, 77), (1, 1, 1, 2**29), (3, 40, 75600, 75600, 8)],
    ids=str,
)
def test_a_huge_call_is_searched_on_a_bounded_one_of_the_same_kind(device, sizes, causal):
    task = without_storage(device, *sizes, causal=causal)
    p = shrink(task.problem)
    assert 0 < p.flops <= 1e13
    assert p.slices * (p.q_len + p.kv_len) * (p.qk_dim + p.v_dim) * 2 <= 2**29
    assert (p.dtype, p.qk_dim, p.v_dim, p.causal) == (torch.float16, 64, 64, causal)
    assert p.heads % p.key_group == p.heads % p.value_group == 0


FAULTS = {
    "half the rows": lambda p: replace(p, q_len=p.q_len // 2),
    "a key short": lambda p: replace(p, kv_len=p.kv_len - 1),
    "scale off by 2%": lambda p: replace(p, scale=p.scale * 1.02),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_rejects_a_wrong_kernel_even_after_a_right_one(monkeypatch, fault):
    task = FLASH_ATTN.task(*random_call())
    config = task.candidates(False)[-1]
    program, spoil = AttentionTunable.program, [lambda p: p]

    def spoilt(task, config):
        return program(task.with_problem(spoil[0](task.problem)), config)

    monkeypatch.setattr(AttentionTunable, "program", spoilt)
    trial = task.trial()
    trial.check(config)
    spoil[0] = FAULTS[fault]
    with pytest.raises(WrongAnswer):
        trial.check(config)


def test_a_tampered_entry_is_refused(cold):
    call = random_call()
    traced(call)
    (path,) = cold.rglob("*.json")
    entry = json.loads(path.read_text()) | {"native_wins": False}
    options = entry["config"]
    edits = [{"implementation": "unknown"}, {"config": {}}, {"config": options | {"unknown": 1}}]
    for name, value in options.items():
        wrong_type = int(value) if isinstance(value, bool) else True
        edits += [{"config": options | {name: bad}} for bad in (-1, 2**20, str(value), wrong_type)]
    for edit, trusted in [({}, True), *((edit, False) for edit in edits)]:
        path.write_text(json.dumps(entry | edit))
        dispatcher.forget()
        with tt.settings(tune="off", native="never"):
            out, record = traced(call)
        assert (record.source == "cache") == trusted, edit
        assert_right(out, call)
