"""Splitting `__getitem__` at its first use of a transform, into a load and a tail.

Both parts are the user's own statements. The load returns the local variables that the tail uses, and the
tail runs on every read with the real transforms.
"""

import ast
import copy
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from fastload.introspection.code import analyze_code
from fastload.introspection.transforms import TRANSFORM_NAME, holds_callable, run_transform

__all__ = ["GetitemSplit", "split_getitem"]

_RANDOM_NAME = re.compile(r"random|^_?rand(n|int|perm|range)?$|^_?rng$", re.I)
_GENERATOR_FACTORIES = ("default_rng", "Random")
_SCOPE_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Global, ast.Nonlocal)


class GetitemSplit(NamedTuple):
    load: FunctionType
    """`load(dataset, index)` returns a dict of local variables."""
    tail: Callable[[object, object, dict[str, object], Callable[..., object]], object]
    """`tail(dataset, index, variables, run)` calls its first transform as `run(transform, *args)`."""
    transform_name: str | None
    """The name of the first transform, if its results replace its arguments or are returned."""
    argument_names: tuple[str, ...]
    """The variables that the first transform is called with. A leading `*` marks an unpacked variable."""
    tail_has_other_calls: bool


def split_getitem(dataset: object, function: FunctionType) -> GetitemSplit | None:
    """Return None if `function` has no tail, or if its source is missing or differs from its code."""
    definition = _parse_definition(function)
    if definition is None or len(parameters := [arg.arg for arg in definition.args.args]) != 2:
        return None
    statements = definition.body

    def get_attribute_name(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == parameters[0]:
            return node.attr
        return ""

    def is_transform(node: ast.AST) -> bool:
        name = get_attribute_name(node)
        return bool(TRANSFORM_NAME.search(name)) and holds_callable(dataset, name)

    def starts_tail(statement: ast.stmt) -> bool:
        nodes = list(ast.walk(statement))
        is_seeded = any(
            isinstance(n, ast.Call) and n.args and _get_name(n.func) in _GENERATOR_FACTORIES for n in nodes
        )
        is_random = not is_seeded and any(_RANDOM_NAME.search(_get_name(node)) for node in nodes)
        return is_random or any(map(is_transform, nodes))

    start = next((index for index, statement in enumerate(statements) if starts_tail(statement)), 0)
    load, tail = statements[:start], statements[start:]
    if not load or any(isinstance(node, (ast.Return, *_SCOPE_NODES)) for node in _walk_statements(load)):
        return None
    calls = [node for node in _walk_statements(tail) if isinstance(node, ast.Call)]
    if any(get_attribute_name(call.func) and not is_transform(call.func) for call in calls):
        return None  # The tail may load other samples, as a mosaic does, so call mode saves more.
    used_names = {node.id for node in _walk_statements(tail) if isinstance(node, ast.Name)}
    if not used_names.isdisjoint(("locals", "vars", "eval", "exec")):
        return None
    assigned = {
        node.id
        for node in _walk_statements(load)
        if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    code = function.__code__
    local_names = {*code.co_varnames, *code.co_cellvars} - set(parameters)
    names = sorted(used_names & (local_names | assigned) - {parameters[0]})
    first_call = _find_leading_call(tail[0], is_transform)
    transform_name = get_attribute_name(first_call.func) if first_call else None
    argument_names = tuple(map(ast.unparse, first_call.args)) if first_call else ()
    tail_has_other_calls = not all(is_transform(call.func) for call in calls)
    for call in calls:
        if is_transform(call.func) and not call.keywords:
            runner = "_fastload_run" if call is first_call else "_fastload_run_transform"
            call.func, call.args = ast.Name(runner, ast.Load()), [call.func, *call.args]
    # A variable is unbound if the branch that assigns it was not taken.
    save_source = "".join(f"try: _fastload_variables[{n!r}] = {n}\nexcept NameError: pass\n" for n in names)
    restore_source = "".join(
        f"if {n!r} in _fastload_variables: {n} = _fastload_variables[{n!r}]\n" for n in names
    )
    # Declare all local variables in the tail, so that none of them resolves to a global.
    declaration_source = "".join(f"{name}: object\n" for name in sorted(local_names) if name.isidentifier())
    epilogue = ast.parse(f"_fastload_variables = {{}}\n{save_source}return _fastload_variables").body
    prologue = ast.parse(declaration_source + restore_source).body
    for node in _walk_statements([*epilogue, *prologue]):
        ast.copy_location(node, tail[0])
    return GetitemSplit(
        _compile_part(function, definition, [], [*load, *epilogue]),
        _compile_part(function, definition, ["_fastload_variables", "_fastload_run"], [*prologue, *tail]),
        transform_name,
        argument_names,
        tail_has_other_calls,
    )


def _get_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _walk_statements(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _find_leading_call(statement: ast.stmt, is_transform: Callable[[ast.AST], bool]) -> ast.Call | None:
    """Match `a, b = self.t(a, b)` or `return self.t(a, b)`, optionally under a test that `self.t` is set."""
    test, node = None, statement
    if isinstance(node, ast.If):
        test, node = ast.unparse(node.test), node.body[0]
    call = getattr(node, "value", None)
    if isinstance(call, ast.IfExp) and test is None:
        test, alternative, call = ast.unparse(call.test), call.orelse, call.body
        if test.endswith(" is None"):
            test, call = test.removesuffix(" is None"), alternative
    if not (isinstance(call, ast.Call) and is_transform(call.func) and call.args and not call.keywords):
        return None
    callee, arguments = ast.unparse(call.func), [ast.unparse(arg) for arg in call.args]
    names = [argument.removeprefix("*") for argument in arguments]
    is_plain = all(map(str.isidentifier, names)) and len(set(names)) == len(names)
    is_plain = is_plain and (names == arguments or len(names) == 1)
    if not is_plain or test not in (None, callee, f"{callee} is not None"):
        return None
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return call if ast.unparse(node.targets[0]).strip("()") == ", ".join(names) else None
    return call if isinstance(node, ast.Return) else None


def _parse_definition(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        compiled = _find_code(compile(tree, code.co_filename, "exec", dont_inherit=True), code)
        if compiled is None or analyze_code(compiled).digest != analyze_code(code).digest:
            return None
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
                is_mangled = any(re.fullmatch(r"_[^_]\w*__\w+", name) for name in analyze_code(code).names)
                return None if is_mangled or node.args.posonlyargs or node.args.kwonlyargs else node
    return None


def _find_code(parent: CodeType, original: CodeType) -> CodeType | None:
    for code in parent.co_consts:
        if isinstance(code, CodeType):
            if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno):
                return code
            if nested_code := _find_code(code, original):
                return nested_code
    return None


def _compile_part(
    function: FunctionType, definition: ast.FunctionDef, extra_parameters: list[str], body: list[ast.stmt]
) -> FunctionType:
    """Compile `body` with the globals and the closure of `function`."""
    part, code = copy.deepcopy(definition), function.__code__
    part.body, part.args.defaults = body, []
    part.args.args += map(ast.arg, extra_parameters)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells["_fastload_run_transform"] = CellType(run_transform)
    module = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    enclosing.body = [part]
    compiled = _find_code(compile(ast.fix_missing_locations(module), code.co_filename, "exec"), code)
    assert compiled is not None
    closure = tuple(cells[name] for name in compiled.co_freevars)
    return FunctionType(compiled, function.__globals__, function.__name__, None, closure)
