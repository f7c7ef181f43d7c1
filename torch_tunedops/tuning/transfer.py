"""Move winners between machines, as one JSON file."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_tunedops import _json
from torch_tunedops.tuning import cache, documents
from torch_tunedops.tuning.cache import Entry, Identity

KIND = "torch_tunedops winners"
FORMAT = 1
MAX_BYTES = 16 * 1024 * 1024
LOCK_TIMEOUT = 60.0
"""Seconds to wait for another import."""

Winner = tuple[Identity, Entry]


@dataclass
class Tally:
    """What became of each key in an import. `kept` counts the `max` entries that a `quick` one did not replace."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    kept: int = 0


def encode(winners: Iterable[Winner]) -> bytes:
    """Raises `BadDocument` rather than make a file that `decode` would refuse."""
    data = documents.encode_list(KIND, FORMAT, "entries", (cache.as_json(*winner) for winner in winners))
    documents.check_size(len(data), MAX_BYTES)
    return data


def decode(data: bytes) -> list[Winner]:
    """Check a whole export. Raises `BadDocument`."""
    documents.check_size(len(data), MAX_BYTES)
    winners = []
    for number, document in enumerate(documents.decode_list(_json.parse(data), KIND, FORMAT, "entries"), 1):
        with _json.inside(f"entry {number}"):
            winner = cache.from_json(document)
            documents.check_size(len(cache.encode(*winner)), cache.MAX_BYTES)
        winners.append(winner)
    return winners


def install(root: Path, winners: Sequence[Winner]) -> Tally:
    """Put `winners` in the cache. Raises `OSError`, having changed no entry, if one of them cannot be written.

    An incoming entry replaces an equally thorough one, so that machines which import one file run the same kernels.
    """
    incoming: dict[Identity, Entry] = {}
    for identity, entry in winners:
        if not _outranks(incoming.get(identity), entry):
            incoming[identity] = entry
    tally = Tally()
    with contextlib.ExitStack() as stack:
        stack.enter_context(cache.writing(root, LOCK_TIMEOUT))
        # Every draft is written before any is renamed: it is the writing that a full or read-only disk fails.
        renames = []
        for identity, entry in incoming.items():
            present = cache.present(root, identity)
            if present == entry:
                tally.unchanged += 1
            elif _outranks(present, entry):
                tally.kept += 1
            else:
                path = cache.entry_path(root, identity)
                cache.make_folder(path)
                if path.is_dir():
                    raise IsADirectoryError(errno.EISDIR, "a folder is in an entry's place", str(path))
                renames.append((identity, stack.enter_context(documents.draft(path, cache.encode(identity, entry)))))
        for identity, draft in renames:
            present = cache.read(root, identity)  # Again, since a search does not wait for long, or has no lock.
            if _outranks(present, incoming[identity]):
                tally.kept += 1
            else:
                documents.when_free(os.replace, draft, cache.entry_path(root, identity))
                tally.added += present is None
                tally.replaced += present is not None
    return tally


def _outranks(present: Entry | None, entry: Entry) -> bool:
    return present is not None and not entry.satisfies(present.tune)
