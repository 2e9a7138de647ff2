"""A digest of the user's code for an environment or a player, by which a resume notices an edit.

It covers the top-level statements that the class or function depends on, in its own file and in
those of the user's that it imports. Comments, layout, docstrings and unrelated code are left out.
"""

import ast
import contextlib
import functools
import hashlib
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from randori.base import arguments, user_code
from randori.base.code_bundle import is_local

_ALL = "*"  # In place of a name, everything in a file.
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def of(thing: Any) -> str | None:
    """The digest of a name, class, function or instance, if it is in a file of the user's."""
    start = _definition(thing)
    if start is None or not is_local(str(start[0])):
        return None
    parse = functools.cache(_statements)
    waiting, seen, texts = [start], set(), set()
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        file, name = wanted
        imports = [each for each in parse(file) if isinstance(each, ast.Import | ast.ImportFrom)]
        is_own = not any(name in _changed_by(each) for each in imports)
        for statement in parse(file):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                waiting += _imports(statement, file, name)
            elif name in (_ALL, *_changed_by(statement, by_methods=is_own)):
                texts.add(text := ast.unparse(statement))
                waiting += [(file, each) for each in _globals(symtable.symtable(text, "", "exec"))]
                for node in ast.walk(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        waiting += _imports(node, file, _ALL)
    if texts and (spec := _registration(thing)) is not None:
        texts.add(repr((spec.max_episode_steps, arguments.store(spec.kwargs))))
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16] if texts else None


def _registration(thing: Any) -> EnvSpec | None:
    is_id = isinstance(thing, str) and not user_code.is_reference(thing)
    return gymnasium.registry.get(thing.rpartition(":")[2]) if is_id else None


def _definition(thing: Any) -> tuple[Path, str] | None:
    """The file in which `thing` is defined, and its name there."""
    if isinstance(thing, str) and not user_code.is_reference(thing):
        thing = getattr(_registration(thing), "entry_point", None)
    if isinstance(thing, str):
        place, _, name = user_code.absolute(thing).rpartition(":")
    else:
        if not isinstance(thing, type):  # A class's `unwrapped` is only the property.
            thing = getattr(thing, "func", None) or getattr(thing, "unwrapped", thing)
        named = thing if hasattr(thing, "__qualname__") else type(thing)
        place, name = named.__module__, named.__qualname__.partition(".")[0]
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    return None if file is None else (Path(file), name)


def _statements(file: Path) -> list[ast.stmt]:
    """Those that importing `file` would run, without docstrings."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body[:1] = [] if len(node.body) > 1 else [ast.Pass()]
    return [
        statement
        for statement in tree.body
        if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test))
    ]


def _globals(scope: symtable.SymbolTable) -> Iterator[str]:
    """The global names that are read in `scope` and in those within it."""
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global())
    for inner in scope.get_children():
        yield from _globals(inner)


def _changed_by(node: ast.AST, by_methods: bool = False) -> Iterator[str]:
    """The global names that a statement binds, or to whose items or attributes it assigns.

    `by_methods` adds those whose methods it calls for their effect, as in `LINES.append(line)`.
    """
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    elif by_methods and isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if isinstance(method := node.value.func, ast.Attribute):
            yield from (each.id for each in ast.walk(method) if isinstance(each, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _changed_by(child, by_methods)


def _imports(node: ast.Import | ast.ImportFrom, file: Path, name: str) -> list[tuple[Path, str]]:
    """Where in the user's files the `name` comes from, if this statement in `file` imports it."""
    found = []
    for alias in node.names:
        if alias.name != _ALL and name not in (_ALL, *_changed_by(alias)):
            continue
        if isinstance(node, ast.Import):
            found += [(source, _ALL) for source in _files(alias.name, 0, file)]
        else:
            module, inner = node.module or "", name if alias.name == _ALL else alias.name
            found += [(source, inner) for source in _files(module, node.level, file)]
            found += [(source, _ALL) for source in _files(f"{module}.{inner}", node.level, file)]
    return found


def _files(module: str, level: int, importer: Path) -> list[Path]:
    """The user's file for a `module`, if there is one. `level` counts a relative import's dots."""
    roots = (
        importer.parents[level - 1 : level] if level else [importer.parent, *map(Path, sys.path)]
    )
    for root in roots:
        stem = Path(root, *module.split("."))
        for source in (stem / "__init__.py", Path(f"{stem}.py")):
            with contextlib.suppress(OSError):
                if source.is_file():
                    return [source] if is_local(str(source.resolve())) else []
    return []
