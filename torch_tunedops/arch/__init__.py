"""What the device can do, and the configs shipped for it."""

from torch_tunedops.arch.detection import Arch, detect, interpreting
from torch_tunedops.arch.tables import Row, lookup

__all__ = ["Arch", "Row", "detect", "interpreting", "lookup"]
