import os

import pytest
import torch

from tests.tuning.samples import CALLS, RESAVED, edited
from torch_tunedops import workloads
from torch_tunedops._json import BadDocument
from torch_tunedops.library import registry
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning import calls
from torch_tunedops.tuning.calls import RecordedCall

CPU = torch.device("cpu")
TENSORS = {
    "transposed": lambda: torch.empty(2, 5, 3).transpose(1, 2),
    "misaligned": lambda: torch.empty(40, dtype=torch.bfloat16)[11:35].view(4, 6),
    "broadcast": lambda: torch.empty(7, dtype=torch.bool).expand(3, 7),
    "sliced": lambda: torch.empty(4, 9, dtype=torch.float8_e4m3fn)[:, 1::2],
    "scalar": lambda: torch.tensor(1),
    "empty": lambda: torch.empty(0, 3),
}


def test_a_file_of_format_1_opens_and_is_written_the_same_way():
    first, second = calls.load(CALLS)
    key = Layout((1, 2, 9, 16), (288, 144, 16, 1), torch.float16)
    query = Layout((1, 2, 24, 16), (768, 16, 32, 1), torch.float16, misalignment=2)
    mask = Layout((1, 2, 24, 9), (0, 0, 0, 1), torch.bool)
    assert first == RecordedCall("flash_attn", (query, key, key, mask, False, 0.125, False), "0123456789abcdef")
    assert second.arguments[3:] == (None, True, None, False)
    assert calls.encode([first, second]).decode() == CALLS.read_text()


@pytest.mark.parametrize("way", RESAVED)
def test_a_resaved_file_opens(way):
    assert calls.decode(RESAVED[way](CALLS.read_text())) == calls.load(CALLS)


@pytest.mark.parametrize("kind", TENSORS)
@pytest.mark.parametrize("make", [RecordedCall.zeros, RecordedCall.outlines])
def test_arguments_survive_the_round_trip(kind, make):
    real, plain = TENSORS[kind](), (None, True, 3, 0.5, "gelu")
    (call,) = calls.decode(calls.encode([RecordedCall.of("op", (real, *plain))]))
    tensor, *rest = make(call, CPU)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == (real.shape, real.stride(), real.dtype, CPU)
    assert tensor.data_ptr() % 16 == real.data_ptr() % 16
    assert [(type(x), x) for x in rest] == [(type(x), x) for x in plain]


def test_an_outline_takes_no_memory_and_cannot_be_computed_with():
    call = RecordedCall("op", (Layout((2**25, 2**25), (2**25, 1), torch.float32),))
    (petabytes,) = call.outlines(CPU)
    assert petabytes.numel() == 2**50
    with pytest.raises(TypeError, match="only read"):
        petabytes.sum()


@pytest.mark.parametrize("value", [float("nan"), object(), (1, 2)], ids=["nan", "object", "tuple"])
def test_an_argument_that_json_cannot_hold_is_refused(value):
    with pytest.raises(BadDocument, match="argument 2"):
        RecordedCall.of("op", (1, value))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("shape", [1, -2, 9, 16], "'shape' must be a list of sizes"),
        ("shape", [1, True, 9, 16], "'shape' must be"),
        ("shape", [2**30] * 4, "too large"),
        ("strides", [1], "one size for each dim"),
        ("strides", ..., "'strides' is missing"),
        ("dtype", "load", "a dtype's name"),
        ("dtype", [], "a dtype's name"),
        ("misalignment", 1, "a multiple of 2 below 16"),
        ("misalignment", 16, "a multiple of 2 below 16"),
        ("misaligned", 2, "no field 'misaligned'"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_place(field, value, message):
    with pytest.raises(BadDocument, match=f"call 1: argument 2: .*{message}"):
        calls.decode(edited(CALLS, "calls", 0, "arguments", 1, field, value=value))


def test_a_huge_file_and_a_pipe_are_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**36)
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("huge", "too large: the limit is 4 MiB"), ("pipe", "not a regular file")]:
        with pytest.raises(BadDocument, match=f"{name}: {cause}"):
            calls.load(tmp_path / name)


@pytest.mark.parametrize("name", workloads.names())
def test_every_shipped_call_is_valid_for_its_op(name, device):
    loaded = workloads.load(name)
    assert len(set(loaded)) == len(loaded) > 0
    for call in loaded:
        if call.op != "flash_attn":
            assert registry.task_for(call, torch.device(device)).defaults()
        else:
            assert registry.task_for(call, torch.device(device)).key()["qk_dim"] == call.arguments[0].shape[-1]


def test_outlines_have_the_key_of_real_arguments(device):
    call, device = calls.load(CALLS)[0], torch.device(device)
    real = registry.dispatcher_for(call.op).describe(*call.zeros(device))
    assert registry.task_for(call, device).problem == real.problem
    assert real.key()["aligned"] is False


def test_a_models_name_is_matched_loosely_but_is_never_a_path():
    assert workloads.load("Wan_1.3B") == workloads.load("wan-1.3b") != workloads.load("wan14b")
    with pytest.raises(LookupError, match=r"the models are .*flux, .*sdxl"):
        workloads.load("../../arch/data/sm90")
