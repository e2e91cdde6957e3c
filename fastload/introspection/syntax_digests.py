"""Digests of functions' syntax trees, by which adapters recognise an unedited copy of a framework."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import TypeGuard

from fastload.system.fingerprints import digest_bytes

__all__ = ["digest_function", "is_assignment_to", "parse_code"]


def digest_function(function: object, ignored_variable: str | None = None) -> str | None:
    """Return a digest that is independent of comments, docstrings, layout and the version of Python.

    Args:
        function: A wrapper is digested itself, and not the function that it wraps.
        ignored_variable: A local variable to which the function may assign any literal.

    Returns:
        None if `function` is not a Python function whose source is available.
    """
    code = getattr(function, "__code__", None)
    return _digest_code(code, code.co_filename, ignored_variable) if isinstance(code, CodeType) else None


def parse_code(code: CodeType) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(code)))


def is_assignment_to(node: ast.AST, variable: str | None) -> TypeGuard[ast.Assign]:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable


@cache
def _digest_code(code: CodeType, file_name: str, ignored_variable: str | None) -> str | None:
    """Digest `code`. `file_name` is only a cache key, because the equality of code objects ignores it."""
    try:
        tokens = list(_iterate_tokens(parse_code(code), ignored_variable))
        return digest_bytes(repr(tokens).encode()).hex()[:16]
    except (OSError, SyntaxError, TypeError, ValueError):
        return None


def _iterate_tokens(node: object, ignored_variable: str | None) -> Iterator[object]:
    if not isinstance(node, ast.AST):
        yield node
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    elif is_assignment_to(node, ignored_variable):
        ast.literal_eval(node.value)
    elif isinstance(node, (ast.Attribute, ast.Name)) and ast.unparse(node) in ("bool", "np.bool", "np.bool_"):
        yield "bool"
    else:
        yield type(node).__name__
        # Field names distinguish `x[n:]` from `x[:n]`. Empty fields are omitted, since new Pythons add some.
        for name, value in ast.iter_fields(node):
            if name == "is_lazy" and not value:  # Python 3.15 adds this to every import.
                continue
            children = value if isinstance(value, list) else [] if value is None else [value]
            if tokens := [token for child in children for token in _iterate_tokens(child, ignored_variable)]:
                yield name, tokens
