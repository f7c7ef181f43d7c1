"""Read a node of Dynamo's graph as a call with named arguments, however the model spelled it."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.compiler import OpOverload, OpOverloadPacket
from torch_tunedops._compat.pytorch import pytorch_sdpa, schema_of
from torch_tunedops.compiler.values import example
from torch_tunedops.ops.scaled_linear.op import SCALED_LINEAR
from torch_tunedops.ops.scaled_linear.product import SCALED_PRODUCT
from torch_tunedops.ops.vector.quantize.op import QUANTIZE

ACTIVATIONS = ("relu", "gelu", "silu")
VIEWS = ("reshape", "permute", "getitem", "chunk", "split", "unbind")
POINTWISE = (*ACTIVATIONS, "add", "sub", "mul", "div", "neg", "pow", "square", "rsqrt", "addcmul", "clamp", "dropout")
COPIES = ("cast", "contiguous", "cat", "stack")

_NAMES: dict[Any, str] = {}
_SIGNATURES: dict[str, inspect.Signature] = {}
_IN_PLACE = {operator.iadd, operator.imul, operator.itruediv, "add_", "mul_", "div_", "addcmul_", "relu_", torch.relu_}


def _define(name: str, signature: Callable[..., None], *spellings: Any) -> None:
    """A string among `spellings` is a tensor's method, and also torch's function of that name if there is one."""
    _SIGNATURES[name] = inspect.signature(signature)
    for spelling in spellings:
        _NAMES[spelling] = name
        if isinstance(spelling, str) and inspect.isroutine(function := vars(torch).get(spelling)):
            _NAMES[function] = name


_define(
    "attention",
    lambda query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False: None,
    pytorch_sdpa,
)
_define("linear", lambda input, weight, bias=None: None, pytorch.linear)
_define(
    "scaled_linear",
    lambda input, weight, weight_scale, bias=None, activation=None, gate=None, residual=None: None,
    torch.ops.tuned.scaled_linear,
    SCALED_LINEAR.public,
)
_define("quantize", lambda input, precision, norm, weight, bias, eps, scale, shift: None, QUANTIZE.opaque)
_define(
    "scaled_product",
    lambda input, input_scale, weight, weight_scale, bias, activation, gate, residual, dtype, fast_accum: None,
    SCALED_PRODUCT.opaque,
)
_define(
    "scaled_mm",
    lambda input, mat2, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False: None,
    pytorch.scaled_mm,
)
# Another package's op is spelled by its whole schema, which needs no import and misses a release that changes it.
_define(
    "kitchen_rope",
    lambda x, freqs_cis: None,
    "comfy_kitchen::apply_rope1(Tensor x, Tensor freqs_cis) -> Tensor",
)
_define(
    "kitchen_rope_of_two",
    lambda xq, xk, freqs_cis: None,
    "comfy_kitchen::apply_rope(Tensor xq, Tensor xk, Tensor freqs_cis) -> (Tensor, Tensor)",
)
_define("conv2d", lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: None, torch.conv2d)
_define(
    "layer_norm",
    lambda input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: None,
    F.layer_norm,
    torch.layer_norm,
)
_define("rms_norm", lambda input, normalized_shape, weight=None, eps=None: None, F.rms_norm, torch.rms_norm)
_define(
    "group_norm",
    lambda input, num_groups, weight=None, bias=None, eps=1e-5, cudnn_enabled=True: None,
    F.group_norm,
    torch.group_norm,
)
_define("relu", lambda input, inplace=False: None, F.relu, "relu", "relu_")
_define("gelu", lambda input, approximate="none": None, pytorch.gelu)
_define("silu", lambda input, inplace=False: None, F.silu)
_define("dropout", lambda input, p=0.5, training=True, inplace=False: None, F.dropout)
_define("add", lambda input, other: None, operator.add, operator.iadd, "add", "add_")
_define("sub", lambda input, other: None, operator.sub, "sub")
_define("mul", lambda input, other: None, operator.mul, operator.imul, "mul", "mul_")
_define("div", lambda input, other: None, operator.truediv, operator.itruediv, "div", "div_")
_define("pow", lambda input, exponent: None, operator.pow, "pow")
_define("neg", lambda input: None, operator.neg, "neg")
_define("square", lambda input: None, "square")
_define("rsqrt", lambda input: None, "rsqrt")
_define("clamp", lambda input, min=None, max=None: None, "clamp", "clip")
_define("addcmul", lambda input, tensor1, tensor2: None, "addcmul", "addcmul_")
_define("mean", lambda input, dim, keepdim=False: None, "mean")
_define("sum", lambda input, dim, keepdim=False: None, "sum")
_define("cat", lambda tensors, dim=0: None, "cat", "concat", "concatenate")
_define("stack", lambda tensors, dim=0: None, "stack")
_define("chunk", lambda input, chunks, dim=0: None, "chunk")
_define("split", lambda input, sizes, dim=0: None, "split", "split_with_sizes")
_define("unbind", lambda input, dim=0: None, "unbind")
_define("getitem", lambda input, index: None, operator.getitem)
_define("setitem", lambda input, index, value: None, operator.setitem)
_define("empty_like", lambda input: None, "empty_like")
_define("view_as_complex", lambda input: None, "view_as_complex")
_define("view_as_real", lambda input: None, "view_as_real")
# What these do is read from their results.
_define("reshape", lambda input, *_, **__: None, "reshape", "view", "flatten", "unflatten", "unsqueeze", "squeeze")
_define("permute", lambda input, *_, **__: None, "permute", "transpose", "swapaxes")
_define("cast", lambda input, *_, **__: None, "to", "type", "type_as", "double", "float", "half", "bfloat16")
_define("contiguous", lambda input, memory_format=None: None, "contiguous")


def name_of(node: Any) -> str | None:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    if _only_regroups(node):
        return "reshape"
    try:
        return _NAMES.get(node.target) or _NAMES.get(_schema(node.target))
    except TypeError:  # A callable that Dynamo was told to leave in the graph need not be hashable.
        return None


def _only_regroups(node: Node) -> bool:
    """Say whether `node` is an `einops.rearrange` that keeps its axes in order. Dynamo may leave one as a call."""
    if [getattr(node.target, key, None) for key in ("__module__", "__name__")] != ["einops.einops", "rearrange"]:
        return False
    if len(node.args) != 2 or not isinstance(example(node.args[0]), torch.Tensor):
        return False
    before, _, after = re.sub("[()]", " ", str(node.args[1])).partition("->")
    return before.split() == after.split()


def _schema(op: Any) -> str:
    if isinstance(op, OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    return str(schema_of(op)) if isinstance(op, OpOverload) else ""


def read(node: Any, *names: str) -> SimpleNamespace | None:
    """Return the arguments of `node`, if it calls one of `names` with no argument that the rewrites do not know."""
    name = name_of(node)
    if name is None or name not in names:
        return None
    try:
        bound = _SIGNATURES[name].bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return SimpleNamespace(**{"inplace": node.target in _IN_PLACE, **bound.arguments})


def activation_of(node: Node) -> str | None:
    """Name the activation that `node` applies, as our ops do."""
    call = read(node, *ACTIVATIONS)
    if call is None:
        return None
    return "gelu_tanh" if getattr(call, "approximate", None) == "tanh" else name_of(node)


def has_one_dim(shape: Any) -> bool:
    shape = example(shape)
    return not isinstance(shape, list | tuple) or len(shape) == 1


def is_pair(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple) and len(tensors) == 2


def either_way(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Return the operands of an `add` or a `mul` that changes neither, in both orders."""
    call = read(node, name)
    return [] if call is None or call.inplace else [(call.input, call.other), (call.other, call.input)]


def addcmul_either_way(node: Any) -> list[tuple[Any, Any, Any]]:
    """Return the factors of an `addcmul` that changes no operand, in both orders, and then its addend."""
    call = read(node, "addcmul")
    if call is None or call.inplace:
        return []
    return [(call.tensor1, call.tensor2, call.input), (call.tensor2, call.tensor1, call.input)]


def reads_data(user: Node, node: Node) -> bool:
    """Say whether `user` needs more of `node` than its shape, dtype and device."""
    if user.target is getattr:
        return user.args[1] not in ("shape", "dtype", "device", "ndim")
    if user.target in (torch.empty_like, torch.zeros_like, torch.ones_like):
        return False
    if user.op != "call_method":
        return True
    if user.target in ("type_as", "to", "view_as", "reshape_as", "expand_as"):
        return user.args[0] is node
    return user.target not in ("size", "dim", "numel", "stride", "new_empty", "new_zeros", "new_ones")
