"""For modules that only hand on names, and must load quickly."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any


def import_on_first_use(module: str, file: str) -> Callable[[str], Any]:
    """The module's `__getattr__`. Its `from ... import` lines, meant for type checkers, say where each name is."""
    lines = (node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.ImportFrom))
    homes = {alias.name: line.module or "" for line in lines for alias in line.names}

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(__import__(homes[name], fromlist=[name]), name)

    return attribute
