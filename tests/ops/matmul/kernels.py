"""Run a call on one config of our kernels, and prove that it did."""

import itertools
from dataclasses import dataclass

import pytest
import torch

import torch_tunedops as tt
from tests.ops.matmul.oracle import assert_right
from torch_tunedops.arch import detect
from torch_tunedops.library.registry import dispatcher_for
from torch_tunedops.tuning.contract import Config

_WALK = dict(order="rows", group=4, subtiles=1, saved_subtiles=1)
_PORTABLE = dict(
    rows=64, columns=128, depth=32, num_warps=4, num_stages=2, descriptors=False, persistent=False, splits=1
)
_HOPPER = dict(rows=128, columns=256, most_stages=8, last_wave="halved", subtiles=4, saved_subtiles=4)


@dataclass(frozen=True)
class Kernel:
    implementation: str
    options: dict

    @property
    def config(self):
        return Config.of(self.implementation, **self.options)

    def but(self, **options):
        return Kernel(self.implementation, self.options | options)

    def takes(self, call):
        return dispatcher_for(call.op).describe(*call).accepts(self.config)

    def run(self, call, saves=False):
        with dispatcher_for(call.op).force(self.config), tt.trace() as calls:
            out = torch.ops.tuned._linear_train(*call) if saves else call.ours()
        assert [(record.op, record.implementation) for record in calls] == [(call.op, self.implementation)]
        return out

    def check(self, call, eps=None):
        out = self.run(call)
        assert out.is_contiguous()
        assert_right(out, call, str(self.config), eps)
        return out


POINTERS = Kernel("portable", _WALK | _PORTABLE)
KERNELS = {
    "pointers": POINTERS,
    "descriptors": POINTERS.but(descriptors=True, persistent=True, subtiles=2, saved_subtiles=4, order="columns"),
    "split": POINTERS.but(splits=4),
    "thin": Kernel("thin", dict(columns=16, depth=256, num_warps=4)),
    "hopper": Kernel("hopper", _WALK | _HOPPER),
}


def available(name, device):
    arch = detect(torch.device(device))
    needs = {"hopper": arch.has_wgmma, "descriptors": arch.has_tma or arch.is_interpreter}
    if not needs.get(name, arch.has_matrix_units):
        pytest.skip(f"{arch.name} cannot run the {name} kernel")
    return KERNELS[name]


SAMPLES = 3


def several_waves(kernel, device, narrow=False):
    """Return a ragged height and width at which `SAMPLES` matrices fill some waves of tiles, and a little of another.

    A `narrow` result has half as many bytes for each sum, so a split needs twice as many tiles to find room.
    """
    processors, across = detect(torch.device(device)).processors, 3
    fewest = processors * (4 if narrow and kernel.options["last_wave"] == "split" else 2)
    counts = itertools.count(0, SAMPLES * across)
    tiles = next(count for count in counts if count > fewest and 0 < count % processors <= max(processors // 8, 1))
    return tiles // (SAMPLES * across) * kernel.options["rows"] - 3, across * kernel.options["columns"] - 16


def last_wave_of(task, kernel):
    """Say what becomes of the last wave. Whatever a config asks, its tiles stay whole if a cut gains nothing."""
    (launch,) = [launch for launch in task.program(kernel.config).launches if "GROUPS" in launch.arguments]
    whole, pieces = launch.arguments["work"].value[:2]
    assert whole >= 2 * launch.programs
    return kernel.options["last_wave"] if pieces else "whole"
