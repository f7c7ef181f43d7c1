"""A new release of PyTorch or Triton may rename anything private, and then only `_compat` should need to change."""

import ast
from pathlib import Path

import torch_tunedops

LIBRARIES = ("torch", "triton")


def private_names(source):
    tree = ast.parse(source)
    origins, names = {}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names.append(f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
                origins[alias.asname or alias.name] = names[-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            root, _, rest = ast.unparse(node).partition(".")
            names.append(f"{origins.get(root)}.{rest}")
    paths = [name.split(".") for name in names if not name.startswith("torch.ops.tuned")]
    return {".".join(x) for x in paths if x[0] in LIBRARIES and any(y[:1] == "_" != y[1:2] for y in x)}


def test_they_are_found():
    source = (
        "import torch\nfrom torch.autograd import profiler\nfrom triton._C import x\nprofiler._on, torch.__version__"
    )
    assert private_names(source) == {"triton._C.x", "torch.autograd.profiler._on"}


def test_only_one_package_uses_them():
    paths = [path for path in Path(torch_tunedops.__file__).parent.rglob("*.py") if path.parent.name != "_compat"]
    assert len(paths) > 100
    assert {str(path): names for path in paths if (names := private_names(path.read_text("utf-8")))} == {}
