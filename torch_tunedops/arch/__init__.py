"""What the device can do, and the configs shipped for it."""

from torch_tunedops.arch.description import Arch, lookup
from torch_tunedops.arch.detection import detect, interpreting
from torch_tunedops.arch.table_format import Facts, Row, Table, serialise
from torch_tunedops.arch.tables import load, parse, shipped

__all__ = ["Arch", "Facts", "Row", "Table", "detect", "interpreting", "load", "lookup", "parse", "serialise", "shipped"]
