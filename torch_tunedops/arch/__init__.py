"""What the device can do, and the configs shipped for it."""

from torch_tunedops.arch.detection import Arch, detect, interpreting
from torch_tunedops.arch.table_format import Facts, Row, Table, parse, serialise
from torch_tunedops.arch.tables import load, lookup

__all__ = ["Arch", "Facts", "Row", "Table", "detect", "interpreting", "load", "lookup", "parse", "serialise"]
