"""A cache folder as a whole: what it holds, and how to empty it. No call of an op comes through here."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch_tunedops import _json
from torch_tunedops._json import BadDocument
from torch_tunedops.tuning import cache, documents
from torch_tunedops.tuning.cache import Entry, Identity

_ENTRY = re.compile(r"[0-9a-f]{32}\.json")
_OPENING = f'{{\n  "format": {cache.FORMAT},\n  "identity": {{'.encode()
_DRAFT = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{32}\.tmp")


@dataclass(frozen=True)
class Inventory:
    """The entries, in a stable order, and why each damaged file is a miss."""

    entries: list[tuple[Identity, Entry]]
    damaged: dict[Path, str]


def scan(root: Path) -> Inventory:
    """Read every entry. A missing folder has none. Raises `OSError` if a folder cannot be listed."""
    entries, damaged = [], {}
    for path in _files(root, _ENTRY):
        try:
            identity, entry = cache.from_json(_json.parse(documents.read(path, cache.MAX_BYTES)))
            if cache.entry_path(root, identity) != path:
                raise BadDocument("its name does not match its identity")
            entries.append((identity, entry))
        except FileNotFoundError:
            continue  # Another process is clearing the cache.
        except (OSError, BadDocument) as error:
            damaged[path] = str(error)
    return Inventory(sorted(entries, key=lambda pair: _order(pair[0])), damaged)


def clear(root: Path) -> int:
    """Remove the entries, and the drafts that killed writers left. Return how many entries there were.

    Lock files stay: they are empty, and removing one that is held would let a second search start beside the first.
    """
    if not _children(root / f"v{cache.FORMAT}"):
        return 0
    with contextlib.ExitStack() as stack:
        try:
            alone = stack.enter_context(cache.writing(root, cache.WRITE_TIMEOUT))
        except cache.LockTimeout:
            alone = False
        entries = [path for path in _files(root, _ENTRY) if _is_ours(path)]
        for path in entries:
            documents.when_free(partial(path.unlink, missing_ok=True))
        if alone:  # Otherwise a draft or an empty folder may be a running writer's.
            drafts = list(_files(root, _DRAFT))
            for path in drafts:
                path.unlink(missing_ok=True)
            for folder in {path.parent for path in (*entries, *drafts)}:
                with contextlib.suppress(OSError):  # It holds something else.
                    folder.rmdir()
    return len(entries)


def _files(root: Path, name: re.Pattern[str]) -> Iterator[Path]:
    """Follows no link to a folder, since what lies behind one is not in the cache."""
    for folder in _children(root / f"v{cache.FORMAT}"):
        if folder.is_dir():
            yield from (path for path in _children(folder) if name.fullmatch(path.name) and not path.is_dir())


def _children(folder: Path) -> list[Path]:
    try:
        return [] if folder.is_symlink() else sorted(folder.iterdir())
    except FileNotFoundError:
        return []


def _is_ours(path: Path) -> bool:
    """Other programs also name JSON files by a hash. A damaged one is ours by its lock or by how it opens."""
    if path.with_suffix(".lock").exists():
        return True
    try:
        data = documents.read(path, cache.MAX_BYTES)
        if _OPENING.startswith(data[: len(_OPENING)]):
            return True
        document = _json.parse(data)
    except (OSError, BadDocument):
        return False
    return isinstance(document, dict) and {"identity", "native_wins"} <= document.keys()


def _order(identity: Identity) -> tuple[object, ...]:
    key = [(name, isinstance(value, str), value) for name, value in identity.key]  # Text and numbers never meet.
    return (
        identity.op,
        identity.gpu,
        identity.torch,
        identity.triton,
        identity.fingerprint,
        key,
        str(identity.conditions),
    )
