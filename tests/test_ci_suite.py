"""Sharing tests out between CI's suites loses none that is not listed so."""

import pytest

from tests.ci_suite import left_out
from tests.subprocesses import need

TESTS = ["tests/a/test_x.py::test_one", "tests/b.py::test_two[sm80]", "tests/b.py::test_two[sm90]", "tests/c.py::test"]


def test_a_listed_test_runs_in_one_suite_and_any_other_in_both():
    listing = "# A heading\n\noldest tests/a/  # A remark\nnewest tests/b.py*[sm80]\n"
    assert left_out("oldest", listing, TESTS) == {TESTS[1]}
    assert left_out("newest", listing, TESTS) == {TESTS[0]}


def test_some_cases_of_a_test_may_run_in_neither():
    listing = "neither tests/b.py*[sm80]\nnewest tests/b.py\n"
    assert left_out("oldest", listing, TESTS) == set(TESTS[1:3])
    assert left_out("newest", listing, TESTS) == {TESTS[1]}


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        ("older tests/a/", "line 1: expected oldest, newest"),
        ("oldest", "line 1: expected oldest, newest"),
        ("oldest tests/a/ tests/b.py", "one pattern"),
        ("oldest tests/gone.py", "no further test matches tests/gone.py"),
        ("oldest tests/b.py\nnewest tests/b.py*sm90", "line 2: no further test matches"),
    ],
)
def test_a_bad_line_is_refused(listing, complaint):
    with pytest.raises(pytest.UsageError, match=complaint):
        left_out("oldest", listing, TESTS)


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_tool_skips_a_test_except_in_ci(monkeypatch, tmp_path, required, outcome):
    monkeypatch.setenv("REQUIRE_TOOLS", required)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs cmake") as raised:
        need("cmake")
    assert raised.type is outcome
