"""Parse JSON that anyone may have written, and check it field by field."""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class BadDocument(ValueError):
    """A file, or part of one, cannot be used. The message is one line that names the cause."""


def parse(data: str | bytes) -> Any:
    """Parse text, or bytes in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises `BadDocument`."""
    if isinstance(data, str):
        data = data.removeprefix("\ufeff")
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


def as_object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise BadDocument(f"expected an object, not {reprlib.repr(document)}")
    return document


def check_names(document: Any, known: Sequence[str]) -> None:
    """Refuse an object that has any field but the `known` ones."""
    for name in as_object(document):
        if name not in known:
            raise BadDocument(f"a field must be one of {', '.join(known)}, not {reprlib.repr(name)}")


def field(document: Any, name: str, expected: str, valid: Callable[[Any], object]) -> Any:
    """Return `document[name]` if it is `valid`. Otherwise say that it should have been `expected`."""
    if name not in as_object(document):
        raise BadDocument(f"{name!r} is missing")
    if not valid(document[name]):
        raise BadDocument(f"{name!r} must be {expected}, not {reprlib.repr(document[name])}")
    return document[name]


def text_field(document: Any, name: str) -> str:
    return field(document, name, "a line of text with no space around it", _is_name)


def choice_field(document: Any, name: str, choices: Sequence[str]) -> str:
    return field(document, name, f"one of {', '.join(choices)}", lambda x: x in choices)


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
