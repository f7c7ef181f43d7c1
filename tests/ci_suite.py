"""A pytest plugin for `.ci/run`: `--suite NAME` leaves out the tests that `.ci/once.txt` gives elsewhere."""

import pytest

from tests.subprocesses import ROOT

SUITES = ("oldest", "newest")
OWNERS = (*SUITES, "neither")
LISTING = ROOT / ".ci" / "once.txt"


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, help="which of CI's two suites this is; needs the whole of tests/")


def pytest_collection_modifyitems(session, config, items):
    # A file that fails to import has no tests, and would be reported as a stale line.
    if (suite := config.getoption("suite")) and not session.testsfailed:
        others = left_out(suite, LISTING.read_text("utf-8"), [item.nodeid for item in items])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in others])
        items[:] = [item for item in items if item.nodeid not in others]


def left_out(suite, listing, tests):
    """Return the ids among `tests` that `suite` does not run. The first line that matches a test decides."""
    owners = {}
    for number, line in enumerate(listing.splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        owner, *pattern = words
        where = f"{LISTING.name}, line {number}"
        if owner not in OWNERS or len(pattern) != 1:
            raise pytest.UsageError(f"{where}: expected {', '.join(OWNERS)} and then one pattern, but got {line!r}")
        prefix, _, suffix = pattern[0].partition("*")
        matches = [x for x in tests if x not in owners and x.startswith(prefix) and suffix in x[len(prefix) :]]
        if not matches:
            raise pytest.UsageError(f"{where}: no further test matches {pattern[0]}")
        owners |= dict.fromkeys(matches, owner)
    return {test for test, owner in owners.items() if owner != suite}
