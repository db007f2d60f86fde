"""The import rules in docs/architecture.md."""

import ast
from pathlib import Path

import shardkit

PACKAGES = [
    "cli",
    "api",
    "integrations",
    "serving",
    "loader",
    "conversion",
    "runtime",
    "distributed",
    "model",
    "shards",
    "checkpoint",
    "tensors",
    "storage",
    "plan",
    "utils",
]
ALLOWED_IMPORTERS = {
    "deepspeed": {"runtime", "distributed"},
    "transformers": {"model"},
    "huggingface_hub": {"storage"},
    "obstore": {"storage"},
    "boto3": {"storage"},
    "vllm": {"integrations"},
}
ROOT = Path(shardkit.__file__).parent


def iter_imports(node):
    """Yield each imported module's name, and whether it is imported for type checking only."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield getattr(node, "module", None) or node.names[0].name, False
    is_typing_block = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        for module, is_typing_only in iter_imports(child):
            yield module, is_typing_only or is_typing_block


def test_every_package_is_listed():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(PACKAGES)


def test_imports_point_down_and_libraries_stay_in_their_packages():
    violations = []
    for index, package in enumerate(PACKAGES):
        for path in (ROOT / package).rglob("*.py"):
            for module, is_typing_only in iter_imports(ast.parse(path.read_text())):
                library, child, *_ = *module.split("."), ""
                is_upward = library == "shardkit" and child in PACKAGES[:index]
                is_misplaced = package not in ALLOWED_IMPORTERS.get(library, {package})
                is_torch_in_plan = (package, library) == ("plan", "torch")
                if is_upward or ((is_torch_in_plan or is_misplaced) and not is_typing_only):
                    violations.append(f"{path.relative_to(ROOT)} imports {module}")
    assert violations == []
