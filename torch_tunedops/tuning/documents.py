"""JSON files that anyone may have written: read within a limit, checked field by field, and replaced atomically."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


class BadDocument(ValueError):
    """A file, or part of one, cannot be used. The message is one line that names the cause."""


def read(path: Path, limit: int) -> bytes:
    """Return the bytes of a regular file of at most `limit` bytes. Raises `OSError` or `BadDocument`."""
    # Without O_NONBLOCK, opening a pipe waits for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise BadDocument("not a regular file")
        check_size(status.st_size, limit)
        return file.read(status.st_size)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise BadDocument(f"too large: the limit is {shown}")


def parse(data: bytes) -> Any:
    """Parse JSON in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises `BadDocument`."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except BadDocument:
        raise
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise BadDocument("the file is empty") from None
        raise BadDocument(f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise BadDocument(f"not UTF-8 or UTF-16 text, at byte {error.start}") from None
    except RecursionError:
        raise BadDocument("not valid JSON: nested too deeply") from None
    except ValueError:
        raise BadDocument("not valid JSON: a number has too many digits") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise BadDocument(f"the field {reprlib.repr(name)} appears twice in one object")
        fields[name] = value
    return fields


def field(document: Any, name: str, expected: str, valid: Callable[[Any], object]) -> Any:
    """Return `document[name]` if it is `valid`. Otherwise say that it should have been `expected`."""
    if not isinstance(document, dict):
        raise BadDocument(f"expected an object, not {reprlib.repr(document)}")
    if name not in document:
        raise BadDocument(f"{name!r} is missing")
    if not valid(document[name]):
        raise BadDocument(f"{name!r} must be {expected}, not {reprlib.repr(document[name])}")
    return document[name]


def text_field(document: Any, name: str) -> str:
    return field(document, name, "a line of text with no space around it", _is_name)


def values_field(document: Any, name: str) -> tuple[tuple[str, int | str], ...]:
    """Return the items of an object of plain values, sorted by name."""
    values = field(document, name, "an object", lambda x: isinstance(x, dict))
    with inside(name):
        for option in values:
            field(values, option, "a whole number, text, true or false", lambda x: isinstance(x, int | str))
    return tuple(sorted(values.items()))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and value == value.strip() != ""


def check_format(document: Any, supported: int) -> None:
    found = field(document, "format", "a whole number", lambda x: type(x) is int)
    if found != supported:
        advice = "; upgrade torch_tunedops" if found > supported else ""
        raise BadDocument(f"written in format {reprlib.repr(found)}, but this release reads {supported}{advice}")


@contextlib.contextmanager
def inside(place: object) -> Iterator[None]:
    """Put `place` in front of the message of any `BadDocument` that the block raises."""
    try:
        yield
    except BadDocument as error:
        raise BadDocument(f"{place}: {error}") from None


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
        os.replace(temporary, path)
