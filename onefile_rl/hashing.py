"""Hashes of code that leave out comments, docstrings and messages, the same under every Python."""

import ast
import functools
import hashlib
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def canonical(node: Any, ours: bool = False) -> Any:
    """A syntax tree as plain lists, without the empty fields that newer Pythons add. In `ours`, the
    package's code, any text with a space in it is part of a message."""
    match node:
        case list():
            return [canonical(each, ours) for each in node if not is_remark(each, ours)]
        case ast.Raise():
            return "raise"
        case ast.Constant() | ast.JoinedStr() if ours and is_prose(node):
            return "message"
        case ast.Constant(value):
            return ascii(value)
        case ast.JoinedStr(values):  # some Pythons put empty texts between an f-string's fields
            return ["f", *(canonical(x) for x in values if getattr(x, "value", None) != "")]
        case ast.AST():
            fields = [(name, canonical(value, ours)) for name, value in ast.iter_fields(node)]
            return [type(node).__name__, *(each for each in fields if each[1] not in (None, []))]
    return node


def is_prose(node: ast.AST) -> bool:
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return any(isinstance(x, ast.Constant) and " " in str(x.value) for x in parts)


def is_remark(node: Any, ours: bool) -> bool:
    match node:
        case ast.Expr(ast.Constant()):
            return True
        case ast.Expr(ast.Call(ast.Name("say") | ast.Attribute(ast.Name("runs"), "say"))):
            return True
        case ast.Assign(value=value):
            return ours and is_prose(value)
    return False


parse = functools.cache(ast.parse)


@functools.cache
def text_hash(text: bytes, ours: bool = False) -> str:
    return hashlib.sha256(ascii(canonical(parse(text), ours)).encode()).hexdigest()


@functools.cache
def package_hash(path: Path) -> str:
    return text_hash(path.read_bytes(), ours=True)


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


@functools.cache
def versions(*libraries: str) -> dict[str, str]:
    found = {name: list(importlib.metadata.distributions(name=name)) for name in libraries}
    return {name: each[0].version for name, each in found.items() if each}
