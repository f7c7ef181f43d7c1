"""The example of docs/extending.md, from its first search to a change of its kernel."""

import json
import re

from tests.subprocesses import ROOT, run_module

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)[1]


def test_the_op_is_searched_cached_compiled_and_traced(tmp_path):
    def source_of_a_call(source, *steps):
        (tmp_path / "squared_relu.py").write_text(source, "utf-8")
        return json.loads(run_module("tests.library.new_op", tmp_path, *steps))

    assert source_of_a_call(EXAMPLE, "use") == "default"
    assert source_of_a_call(EXAMPLE.replace("    at = ", "    # A comment.\n    at = ")) == "cache"
    assert source_of_a_call(EXAMPLE.replace("x < 0", "x <= 0")) == "default"
