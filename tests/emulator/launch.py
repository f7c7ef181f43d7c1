"""Turn a kernel and all that it calls into plain Python over `language`, and run a `Launch` of it."""

import __future__

import ast
import contextlib
import functools
import inspect
import sys
import types
from unittest import mock

import numpy as np
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tests.emulator import language, shared, tensors
from tests.emulator.warps import Block
from torch_tunedops._compat.triton import tma_copies
from torch_tunedops.arch import Arch, detection
from torch_tunedops.ops.attention.hopper_backward import kernel as backward
from torch_tunedops.ops.matmul.hopper import pipeline
from torch_tunedops.runtime import launch as launches

_SCALARS = {"i32": tl.int32, "i64": tl.int64, "fp32": tl.float32}
_load, _store = tma_copies()
_STAND_INS = {
    id(original): stand_in
    for original, stand_in in [
        (gl, language),
        (tl, language),
        (hopper.tma, shared.tma),
        (hopper.mbarrier, shared.mbarrier),
        (hopper.fence_async_shared, shared.fence_async_shared),
        (hopper.warpgroup_mma, shared.warpgroup_mma),
        (hopper.warpgroup_mma_wait, shared.warpgroup_mma_wait),
        (_load, shared.async_load),
        (_store, shared.async_store),
        (pipeline._reinterpret, shared.Buffer.reinterpret),
        (backward._tma_add, functools.partial(shared.async_store, adds=True)),
    ]
}


class _Dialect(ast.NodeTransformer):
    """In a kernel, `not` of a tensor is a tensor, and a constant has a `value`."""

    def visit_Attribute(self, node):
        self.generic_visit(node)
        return node.value if node.attr == "value" else node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        return ast.copy_location(ast.Call(ast.Name("_not", ast.Load()), [node.operand], []), node)


_BUILTINS = {
    "_not": lambda x: x == 0 if isinstance(x, tensors.Tensor) else not x,
    "range": lambda *bounds: map(tensors.to_tensor, range(*bounds)),
}
_modules = {}


def translated(name):
    """Return a module's names as its emulated functions see them."""
    if name not in _modules:
        _modules[name] = twin = types.SimpleNamespace(**_BUILTINS)
        for attribute, value in list(vars(sys.modules[name]).items()):
            setattr(twin, attribute, _translate(value))
    return _modules[name]


@functools.cache
def _function(source):
    lines, first = inspect.getsourcelines(source)
    tree = ast.increment_lineno(_Dialect().visit(ast.parse("".join(lines))), first - 1)
    tree.body[0].decorator_list = []
    code = compile(
        ast.fix_missing_locations(tree), inspect.getfile(source), "exec", __future__.annotations.compiler_flag
    )
    defined = {}
    exec(code, vars(translated(source.__module__)), defined)
    return defined[source.__name__]


def _translate(value):
    if isinstance(value, tl.constexpr):
        return value.value
    if isinstance(value, types.ModuleType) and value.__name__.startswith("torch_tunedops."):
        return translated(value.__name__)
    if inspect.isfunction(source := getattr(value, "fn", None)):
        return lambda *args, **kwargs: _function(source)(*args, **kwargs)
    return _STAND_INS.get(id(value), value)


def _value(argument, operands):
    if isinstance(argument, launches.Pointer):
        return tensors.Pointer.at(operands[argument.tensor])
    if isinstance(argument, launches.Descriptor):
        return shared.Descriptor(operands[argument.tensor], argument)
    if not isinstance(argument, launches.Scalar):
        return argument
    if isinstance(argument.value, tuple):
        return tuple(tensors.Tensor(item, _SCALARS[argument.type]) for item in argument.value)
    return tensors.Tensor(argument.value, _SCALARS[argument.type])


def run(launch, operands):
    with np.errstate(all="ignore"):
        arguments = [_value(launch.arguments[name], operands) for name in launch.kernel.arg_names]
        for program in range(launch.programs):
            Block.running = Block(program, launch.programs)
            _function(launch.kernel.fn)(*arguments)


class _Hopper(Arch):
    has_wgmma = True


@contextlib.contextmanager
def hopper_on_the_cpu():
    """Give the interpreter's architecture the Hopper kernels."""
    interpret = launches.Launch.interpret

    def either(launch, operands):
        (run if isinstance(launch.kernel, gluon._runtime.GluonJITFunction) else interpret)(launch, operands)

    arch = _Hopper(**vars(detection._INTERPRETER))
    with mock.patch.object(launches.Launch, "interpret", either), mock.patch.object(detection, "_INTERPRETER", arch):
        yield
