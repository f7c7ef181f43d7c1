"""A checkpoint loads right, or raises."""

import pytest
import torch
from safetensors.torch import load, load_model, save

import torch_tunedops as tt
from tests.integrations import tiny_models
from tests.integrations.checks import require
from tests.quantization import models
from tests.quantization.layers import DTYPES, mlp, quantized_mlp, rows, run, snapshot


def saved(model):
    return load(save(model.state_dict()))


@pytest.mark.parametrize("way", ["copy", "assign", "assign on meta", "to_empty"])
def test_a_round_trip(precision, way):
    model, fresh = (
        quantized_mlp(precision),
        quantized_mlp(precision, "cpu" if way in ("copy", "assign") else "meta", seed=1),
    )
    state = saved(model)
    assert {name: x.dtype for name, x in state.items() if name.startswith("0.")} == {
        "0.weight": DTYPES[precision],
        "0.weight_scale": torch.float32,
        "0.bias": torch.bfloat16,
    }
    if way == "to_empty":
        fresh.to_empty(device="cpu")
    fresh.load_state_dict(state, assign=way.startswith("assign"))
    assert torch.equal(run(fresh, rows()), run(model, rows()))
    assert not fresh.requires_grad_(True)[0].weight.requires_grad


@pytest.mark.parametrize("assign", [False, True])
def test_a_weight_stays_frozen_when_loading_swaps_tensors(assign):
    model, fresh = quantized_mlp("fp8"), quantized_mlp("fp8", seed=1)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        fresh.load_state_dict(saved(model), assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert torch.equal(run(fresh, rows()), run(model, rows()))
    assert not fresh.requires_grad_(True)[0].weight.requires_grad


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("shape", [(), (128, 1)])
def test_other_libraries_scales_load(shape, assign):
    model = quantized_mlp("fp8")
    model.load_state_dict(saved(model) | {"2.weight_scale": torch.full(shape, 0.5).bfloat16()}, assign=assign)
    assert model[2].weight_scale.dtype == torch.float32 and model[2].weight_scale.tolist() == [0.5] * 128


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: saved(mlp(seed=1)), r"0.weight is torch.bfloat16 in the checkpoint.*load it before tt.quantize"),
        (lambda: saved(quantized_mlp("int8")), "the layer is in fp8: quantise the model to 'int8'"),
        (lambda: saved(mlp().to(torch.float8_e4m3fn)), "must have both 0.weight and 0.weight_scale"),
        (lambda: saved(quantized_mlp("fp8")) | {"0.weight_scale": torch.ones(1, 256)}, r"has shape \(1, 256\)"),
    ],
)
def test_a_wrong_checkpoint_raises_even_without_strict(state, message, assign):
    model = quantized_mlp("fp8")
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state(), strict=False, assign=assign)
    assert snapshot(model) == before


def test_a_checkpoint_of_other_tensors_loads_without_strict():
    model = quantized_mlp("fp8")
    model.load_state_dict({"0.bias": torch.ones(256)}, strict=False)
    assert model[0].bias.eq(1).all()


def test_a_denoiser_loads_without_ever_holding_16_bit_weights(any_width):
    model, inputs = tiny_models.denoiser("wan", "cpu", torch.float32)
    count = len(tt.quantize(model))
    with require("accelerate").init_empty_weights():
        fresh = type(model).from_config(model.config)
    tt.quantize(fresh)
    fresh.load_state_dict(saved(model), assign=True)
    assert torch.equal(run(fresh, **inputs, products=count)[0], run(model, **inputs, products=count)[0])


def test_an_unquantised_model_refuses_8_bits(precision):
    with pytest.raises(RuntimeError, match=r"Unexpected key.*weight_scale"):
        mlp().load_state_dict(saved(quantized_mlp(precision)))


@pytest.mark.parametrize("name", ["flux", "llama"])
def test_from_pretrained_refuses_what_save_pretrained_wrote(name, precision, any_width, tmp_path):
    model = models.BUILDERS[name]()
    cls = type(model)
    tt.quantize(model, precision)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantization config"):
        cls.from_pretrained(tmp_path)

    fresh = (
        cls.from_config(cls.load_config(tmp_path))
        if name == "flux"
        else cls(cls.config_class.from_pretrained(tmp_path))
    )
    tt.quantize(fresh, precision)
    load_model(fresh, *tmp_path.glob("*.safetensors"))
    assert snapshot(fresh) == snapshot(model)
