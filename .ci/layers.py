"""Checks that includes and imports point down the layers, and that one module holds PyTorch's
private names. It prints each violation, and exits with status 1 if there is any."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Layers = list[tuple[str, ...]]

#: From the bottom up. A folder may use itself and earlier rows, but not the others of its own row.
CPP: Layers = [
    ("rules",),
    ("program",),
    ("problem", "cuda/ptx", "cuda/runtime"),
    ("cpu", "cuda/common"),
    ("cuda/launch",),
    ("cuda/sm80", "cuda/sm90"),
    ("cuda/decode", "cuda/tangent"),
    ("cuda/prefill",),
    ("cuda/plan",),
    ("api",),
    ("c_api",),
]
#: The empty name is the package itself, with the public names.
PYTHON: Layers = [
    ("_torch", "_native"),
    ("_trace",),
    ("_ops",),
    ("_api",),
    ("compat", "distributed", "transformers", "vllm"),
    ("_pickles", "_warmup"),
    ("",),
    ("bench",),
    ("paper",),
    ("cli",),
    ("__main__",),
]
PRIVATE_TORCH = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[A-Za-z]")
#: These private attributes are NamedTuple's, transformers' and vLLM's. Any other that the package
#: uses but does not define is taken for PyTorch's, as a variable does not show what it holds.
NOT_TORCH = {
    *("_asdict", "_fields", "_replace"),
    *("_attn_implementation_internal", "_from_config", "_supports_flash_attn", "_supports_sdpa"),
    "_kv_token_views",
    *("_k_scale", "_v_scale"),
}


def points_up(layers: Layers, user: str, used: str) -> bool:
    rows = {name: row for row, names in enumerate(layers) for name in names}
    return user != used and rows[used] >= rows[user]


def cpp_violations(root: Path) -> Iterator[str]:
    def folder(path: Path) -> str:
        return "/".join(path.parts[: 2 if path.parts[0] == "cuda" else 1])

    for file in sorted(path for path in root.rglob("*") if path.suffix in (".h", ".cuh", ".cpp")):
        for header in re.findall(r'#include "(?!ioattn/)(.+)"', file.read_text()):
            if points_up(CPP, folder(file.relative_to(root)), folder(Path(header))):
                yield f"{file} includes {header}, which is not in a layer below it"


def imports_of(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defined_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def python_violations(root: Path) -> Iterator[str]:
    def layer(name: str) -> str:
        return name if any(name in row for row in PYTHON) else ""

    trees = {file: ast.parse(file.read_text()) for file in sorted(root.rglob("*.py"))}
    known = NOT_TORCH.union(*map(defined_in, trees.values()))
    for file, tree in trees.items():
        top = file.relative_to(root).parts[0].removesuffix(".py")
        if top != "__init__" and not layer(top):
            yield f"{file} is in no layer"
        names = list(imports_of(tree))
        for name in names:
            package, module, *_ = f"{name}.".split(".")
            if package == "ioattn" and points_up(PYTHON, layer(top), layer(module)):
                yield f"{file} imports {name}, which is not in a layer below it"
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        private = set(filter(PRIVATE_TORCH.match, [*names, *map(ast.unparse, attributes)]))
        for node in attributes:
            if re.match("_[A-Za-z]", node.attr) and node.attr not in known:
                private.add(ast.unparse(node))
        if top != "_torch":
            for name in sorted(private):
                yield f"{file} uses {name}; PyTorch's private names belong in _torch.py"


if __name__ == "__main__":
    violations = [*cpp_violations(Path("src")), *python_violations(Path("python/ioattn"))]
    sys.exit("\n".join(violations) or None)
