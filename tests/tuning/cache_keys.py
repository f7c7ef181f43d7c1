"""Print every kernel's key in Triton's cache. The argument is the direction in which they are first compiled."""

import importlib
import json
import pkgutil
import sys
from unittest import mock

from triton import JITFunction

from torch_tunedops import ops
from torch_tunedops.runtime import launch


def main(direction):
    modules = [importlib.import_module(x.name) for x in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    found = {name: x for module in modules for name, x in vars(module).items() if isinstance(x, JITFunction)}
    names = sorted(name for name in found if name.startswith("tuned_"))[::direction]
    with mock.patch.object(launch, "_compile", lambda kernel, *_: kernel.cache_key):
        keys = {x: launch.Launch(found[x], 1, dict.fromkeys(found[x].arg_names), {}).compile(None) for x in names}
    print(json.dumps(keys))


if __name__ == "__main__":
    main(int(sys.argv[1]))
