"""JSON files that anyone may have written: read within a limit, and replaced atomically."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch_tunedops._json import BadDocument, check_format, field

T = TypeVar("T")

BUSY_TIMEOUT = 2.0
"""Seconds. A reader of ours keeps a file for a millisecond, and a virus scanner for longer."""


def when_free(operation: Callable[..., T], *args: object) -> T:
    """Open, replace or remove a file. Windows refuses while another process has it open, or is replacing it."""
    deadline = time.monotonic() + BUSY_TIMEOUT
    while sys.platform == "win32" and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return operation(*args)
        time.sleep(0.01)
    return operation(*args)


def read(path: Path, limit: int) -> bytes:
    """Return the bytes of a regular file of at most `limit` bytes. Raises `OSError` or `BadDocument`."""
    with open(path, "rb", opener=_open_without_blocking) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise BadDocument("not a regular file")
        check_size(status.st_size, limit)
        return file.read(status.st_size)


def _open_without_blocking(name: str, flags: int) -> int:
    """Without O_NONBLOCK, opening a pipe waits for a writer."""
    return when_free(os.open, name, flags | getattr(os, "O_NONBLOCK", 0))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise BadDocument(f"too large: the limit is {shown}")


def encode_list(kind: str, version: int, name: str, items: Iterable[Any]) -> bytes:
    """Encode a versioned list with one item on each line, which keeps it short and easy to compare."""
    lines = ",\n".join(json.dumps(item) for item in items)
    return f'{{"kind": "{kind}", "format": {version}, "{name}": [\n{lines}\n]}}\n'.encode()


def decode_list(document: Any, kind: str, version: int, name: str) -> list[Any]:
    field(document, "kind", repr(kind), lambda x: x == kind)
    check_format(document, version)
    return field(document, name, "a list", lambda x: isinstance(x, list))


@contextlib.contextmanager
def draft(path: Path, data: bytes) -> Iterator[Path]:
    """Write `data` beside `path`, for the block to rename. Otherwise it is removed."""
    # Not `tempfile`: its files are private to one user, and a cache may be shared.
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def replace(path: Path, data: bytes) -> None:
    """Give `path` new content. A reader sees all of the old or all of the new, even if this process is killed."""
    with draft(path, data) as temporary:
        when_free(os.replace, temporary, path)
