"""A pytest plugin for `.ci/run`: `--suite NAME` leaves out the tests that `.ci/once.txt` gives to the other suite."""

import pytest

from tests.subprocesses import ROOT

SUITES = ("oldest", "newest")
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
    """Return the ids among `tests` that `suite` does not run. A line that is stale or overlaps another is an error."""
    owners = {}
    for number, line in enumerate(listing.splitlines(), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        owner, *pattern = words
        where = f"{LISTING.name}, line {number}"
        if owner not in SUITES or len(pattern) != 1:
            raise pytest.UsageError(f"{where}: expected {' or '.join(SUITES)} and then one pattern, but got {line!r}")
        prefix, _, suffix = pattern[0].partition("*")
        matches = [test for test in tests if test.startswith(prefix) and suffix in test[len(prefix) :]]
        if not matches:
            raise pytest.UsageError(f"{where}: no test matches {pattern[0]}")
        if twice := owners.keys() & matches:
            raise pytest.UsageError(f"{where}: an earlier line lists {min(twice)} too")
        owners |= dict.fromkeys(matches, owner)
    return {test for test, owner in owners.items() if owner != suite}
