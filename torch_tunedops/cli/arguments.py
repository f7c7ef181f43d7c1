"""Argument types for argparse."""

import argparse

from torch_tunedops._settings import parse_tolerance


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def tolerance(text: str) -> float:
    try:
        return parse_tolerance(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
