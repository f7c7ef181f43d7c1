"""Describe a device by its features, so that ops never test an architecture's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from triton.backends.compiler import GPUTarget

from torch_tunedops._compat.triton import DESCRIPTORS_RESERVE_MEMORY
from torch_tunedops.arch import families, probe, tables
from torch_tunedops.arch.table_format import Facts, Row, Table

_VENDORS = {"cuda": "nvidia", "hip": "amd", "npu": "ascend"}


@dataclass(frozen=True)
class Arch:
    """A kind of device. The fields come from the driver, and the features from its table. No property raises.

    Attributes:
        name: "sm90", "gfx942", "ascend910b", "interpreter", or the device type where there are no kernels ("cpu").
        gpu: the product's name.
        processors: the number of SMs or compute units.
        shared_memory: the bytes that one block may opt in to.
        target: what Triton compiles for, if it compiles.
        fault: what the installation lacks for this GPU, and how to get it. There is then no target.
    """

    name: str
    gpu: str
    processors: int
    shared_memory: int
    target: GPUTarget | None
    fault: str | None = None

    @property
    def is_interpreter(self) -> bool:
        return self.name == "interpreter"

    @property
    def vendor(self) -> str | None:
        return None if self.target is None else _VENDORS.get(self.target.backend)

    @property
    def wave_size(self) -> int:
        """The threads in a warp or wavefront. 0 on Ascend, which has neither."""
        return 32 if self.target is None else int(self.target.warp_size)

    @property
    def has_tma(self) -> bool:
        return "tma" in self._features

    @property
    def takes_descriptors(self) -> bool:
        """Whether kernels should use tensor descriptors. After Hopper, Triton 3.6 reserves about 3.5 GB for them."""
        return self.is_interpreter or (self.has_tma and (self.has_wgmma or not DESCRIPTORS_RESERVE_MEMORY))

    @property
    def has_wgmma(self) -> bool:
        return "wgmma" in self._features

    @property
    def has_mfma(self) -> bool:
        return "mfma" in self._features

    @property
    def has_e4m3(self) -> bool:
        """Whether the matrix units take `float8_e4m3fn`. All of them take int8."""
        return self.is_interpreter or "e4m3" in self._features

    @property
    def has_matrix_units(self) -> bool:
        """Whether our kernels' `tl.dot` is worth running. The interpreter stands in for a GPU where it is."""
        return self.obstacle is None

    @property
    def obstacle(self) -> str | None:
        """Why the built-in kernels cannot run here, as a reason for the trace. None if they can."""
        if self.is_interpreter:
            return None
        if self.target is None:
            return self.fault or f"there are no kernels for {self.name}"
        if self.vendor == "ascend":
            return f"the built-in kernels have no launch path on {self.gpu}"
        if "matrix_units" not in self._features:
            return f"{self.name} has no matrix units that our kernels can use"
        # A table's architecture is compiled for by the tests. About any other, only the installed Triton can tell.
        return None if self.name in tables.shipped() else probe.obstacle(self.name, self.target)

    @property
    def donor(self) -> str | None:
        """The architecture whose table serves this one, if it has none of its own."""
        try:
            lender, table = _serving(self.name)
        except (OSError, ValueError):
            return None
        return lender if table is not None and lender != self.name and self.has_matrix_units else None

    @property
    def facts(self) -> Facts | None:
        """Those in its own table or its nearest relative's, if that can be read."""
        try:
            table = _serving(self.name)[1]
        except (OSError, ValueError):  # `lookup` reports it.
            return None
        return None if table is None else table.facts

    @property
    def _features(self) -> tuple[str, ...]:
        if self.target is None:
            return ()
        if (facts := self.facts) is not None:
            return facts.features
        # A damaged table costs its rows and the specialised kernels, but a search can still tune the portable ones.
        return ("matrix_units",) if families.has_family(self.name) else ()


def lookup(arch: Arch, op: str, key: Mapping[str, object]) -> list[Row]:
    """Return the rows that match `key`, in file order, from `arch`'s table or else from that of `arch.donor`.

    Raises:
        OSError: if the file cannot be read. The next lookup tries again.
        ValueError: if it is malformed. Likewise.
    """
    lender, table = _serving(arch.name)
    rows = [row for row in table.ops.get(op, ()) if row.matches(key)] if table is not None else []
    return rows if not rows or lender == arch.name or arch.has_matrix_units else []


def _serving(name: str) -> tuple[str | None, Table | None]:
    lender = name if tables.load(name) is not None else families.relative(name)
    return lender, None if lender is None else tables.load(lender)
