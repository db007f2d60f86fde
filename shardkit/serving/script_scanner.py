"""Finding how a script affects its own imports, which a forked rank has done already."""

import ast
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardkit.distributed.fork_server.protocol import ImportSettings


def find_import_settings(syntax_tree: ast.AST, directory: Path) -> ImportSettings:
    """Inspect a script in `directory`, and the modules there that it imports, at any depth."""
    trees = list(_iter_local_trees(syntax_tree, directory))
    imported_names = {name for tree in trees for _, name in _iter_imports(tree)}
    return ImportSettings(
        assigned_variables=frozenset(
            name for tree in trees for name in iter_assigned_variables(tree)
        ),
        local_modules=frozenset(module.name for module in pkgutil.iter_modules([str(directory)])),
        changes_search_path=any(map(changes_search_path, trees)),
        loads_dotenv="dotenv" in imported_names,
    )


def _iter_local_trees(syntax_tree: ast.AST, directory: Path) -> Iterator[ast.AST]:
    pending = [(syntax_tree, directory)]
    visited_paths = set()
    while pending:
        tree, package_directory = pending.pop()
        yield tree
        for level, name in _iter_imports(tree):
            root = package_directory.joinpath(*[".."] * (level - 1)) if level else directory
            stem = root.joinpath(*name.split("."))
            for candidate in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
                # The import itself reports a module that is missing or invalid.
                with suppress(OSError, SyntaxError, ValueError):
                    if (path := candidate.resolve(strict=True)) not in visited_paths:
                        visited_paths.add(path)
                        pending.append((ast.parse(path.read_bytes()), path.parent))


def _iter_imports(syntax_tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the relative level and name of each module that may be imported, parents included."""
    for node in ast.walk(syntax_tree):
        match node:
            case ast.Import(names=aliases):
                level = 0
                parent_names = []
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parent_names = module.split(".") if module else []
            case _:
                continue
        for alias in aliases:
            parts = [*parent_names, *alias.name.split(".")]
            yield from ((level, ".".join(parts[: index + 1])) for index in range(len(parts)))


def iter_assigned_variables(syntax_tree: ast.AST) -> Iterator[str]:
    """Yield each environment variable that the code sets or removes by a literal name.

    Scripts often set `HF_HOME` or the like above their imports, which a fork has done already.
    """
    for node in ast.walk(syntax_tree):
        match node:
            case ast.Subscript(value=target, slice=name, ctx=ast.Store() | ast.Del()):
                names: list[ast.expr | None] = [name]
            case ast.Call(
                func=ast.Attribute(value=target, attr="setdefault" | "pop"), args=[name, *_]
            ):
                names = [name]
            case ast.AugAssign(target=target, value=ast.Dict(keys=keys)):
                names = keys
            case ast.Call(func=ast.Attribute(value=target, attr="update")):
                names = [ast.Constant(keyword.arg) for keyword in node.keywords]
                names += [
                    key for each in node.args if isinstance(each, ast.Dict) for key in each.keys
                ]
            case _:
                continue
        if ast.unparse(target).endswith("environ"):
            for literal in names:
                if isinstance(literal, ast.Constant) and isinstance(literal.value, str):
                    yield literal.value


def changes_search_path(syntax_tree: ast.AST) -> bool:
    """Return whether the code can put a directory before the installed packages in `sys.path`."""
    for node in ast.walk(syntax_tree):
        match node:
            case (
                ast.Call(func=ast.Attribute(value=target, attr="insert"))
                | ast.Subscript(value=target, ctx=ast.Store())
                | (ast.Attribute(ctx=ast.Store()) as target)
            ) if ast.unparse(target) == "sys.path":
                return True
    return False
