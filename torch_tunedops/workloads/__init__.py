"""The distinct calls of one forward pass of well-known models, in a JSON file each."""

from __future__ import annotations

import re
from pathlib import Path

from torch_tunedops.tuning import calls

_FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.json"))


def load(name: str) -> list[calls.RecordedCall]:
    """Return a model's calls. Letter case and punctuation in `name` do not matter. Raises `LookupError`."""
    for known in names():
        if _bare(known) == _bare(name):
            return calls.load(_FOLDER / f"{known}.json")
    raise LookupError(f"unknown model {name!r}; the models are {', '.join(names())}")


def _bare(name: str) -> str:
    return re.sub(r"[-_.\s]", "", name.lower())
