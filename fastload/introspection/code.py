"""Digests of code and the names that it uses, independent of its line numbers, and the origin of code."""

import dis
import os
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from fastload.system.fingerprints import digest_bytes

__all__ = [
    "CodeFacts",
    "analyze_code",
    "digest_framework_checkouts",
    "get_defining_module",
    "get_library_identity",
    "get_package_name",
    "import_user_modules",
    "is_pure_python",
    "is_user_defined",
    "is_user_file",
]

_LIBRARY_ROOTS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1]))
_LIBRARY_PREFIXES = tuple(os.path.join(directory, "") for directory in _LIBRARY_ROOTS)
# These packages count as libraries even in a checkout, because their registries reach all the code and
# state of a run.
_FRAMEWORKS = ("mmcv", "mmengine")


class CodeFacts(NamedTuple):
    digest: bytes
    names: frozenset[str]
    """The globals and attributes that the code names."""
    assigned: frozenset[str]
    """The globals and attributes that the code assigns."""
    texts: frozenset[str]
    imports: tuple[tuple[str, int], ...]
    """The module and the level of each import statement."""


@lru_cache(4096)
def analyze_code(code: CodeType) -> CodeFacts:
    """Return the facts of `code`, including those of its nested functions and comprehensions."""
    nested_facts = [analyze_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    texts: set[str] = set()
    constants = [_describe_constant(constant, texts) for constant in code.co_consts]
    instructions = [
        instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
    ]
    assigned = {
        instruction.argval
        for instruction in instructions
        if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL")
    }
    imports = [
        (instruction.argval, instructions[index - 2].argval)
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    handlers = getattr(code, "co_exceptiontable", b"")
    return CodeFacts(
        digest_bytes(repr((code.co_code, handlers, code.co_names, arguments, constants)).encode()),
        frozenset(code.co_names).union(*(facts.names for facts in nested_facts)),
        frozenset(assigned).union(*(facts.assigned for facts in nested_facts)),
        frozenset(texts).union(*(facts.texts for facts in nested_facts)),
        (*imports, *(statement for facts in nested_facts for statement in facts.imports)),
    )


def get_defining_module(definition: object) -> ModuleType | None:
    if isinstance(definition, ModuleType):
        return definition
    return sys.modules.get(getattr(definition, "__module__", None) or "builtins")


def get_package_name(definition: object) -> str:
    """Return the top-level package of `definition`.

    A function's `__module__` is not used, because a decorator copies it from the wrapped function.
    """
    if isinstance(definition, FunctionType):
        return str(definition.__globals__.get("__name__")).partition(".")[0]
    return getattr(get_defining_module(definition), "__name__", "builtins").partition(".")[0]


def is_user_defined(definition: type | FunctionType | ModuleType) -> bool:
    """Return whether `definition` is from neither the standard library nor an installed package."""
    if isinstance(definition, FunctionType):
        # `__module__` is not used, because a decorator copies it from the wrapped function.
        name, file = definition.__globals__.get("__name__"), definition.__globals__.get("__file__")
    elif (module := get_defining_module(definition)) is None:
        return True
    else:
        name, file = module.__name__, vars(module).get("__file__") or _get_package_directory(module)
    if file is None:  # The definition is from a notebook, from `exec`, or from a built-in module.
        return name not in sys.stdlib_module_names and (name is None or "." not in name)
    return is_user_file(file) and not _is_framework(name)


def is_pure_python(cls: type) -> bool:
    """Return whether instances of `cls` have no native state, and so hold only their attributes."""
    return _is_pure_python(cls)


@lru_cache(4096)
def _is_pure_python(cls: type) -> bool:
    return not any(
        type(member) is BuiltinFunctionType if name == "__new__" else _is_native_method(member, base)
        for base in cls.__mro__[:-1]
        for name, member in vars(base).items()
    )


def get_library_identity(definition: object) -> str:
    """Return a string that changes with the library's version and with the source file of `definition`."""
    # A decorator's wrapper has the `__module__` of the user's function.
    module = (
        sys.modules.get(definition.__globals__.get("__name__", ""))
        if isinstance(definition, FunctionType)
        else get_defining_module(definition)
    )
    name = module.__name__ if module else ""
    package = sys.modules.get(name.partition(".")[0])
    version = vars(package).get("__version__") if package else None
    source = _digest_source_file(vars(module).get("__file__") if module else None)
    checkout_digest = digest_framework_checkouts() if _is_framework(name) else ""
    return f"{name}:{getattr(definition, '__qualname__', '')} {version} {source}{checkout_digest}"


@cache
def digest_framework_checkouts() -> str:
    """Return a digest of the source of the frameworks in checkouts, whose versions do not reflect edits."""
    origins = [spec.origin for spec in map(find_spec, _FRAMEWORKS) if spec and spec.origin]
    files = [file for origin in filter(is_user_file, origins) for file in Path(origin).parent.rglob("*.py")]
    if not files:
        return ""
    return digest_bytes("".join(_digest_source_file(str(file)) for file in sorted(files)).encode()).hex()


def import_user_modules(function: FunctionType) -> list[ModuleType]:
    """Import and return the user's modules that `function` imports when it runs."""
    modules = []
    for name, level in analyze_code(function.__code__).imports:
        with suppress(Exception):  # The statement may be in a branch that never runs.
            name = resolve_name("." * level + name, function.__globals__.get("__package__"))
            spec = None if _is_framework(name) else find_spec(name.partition(".")[0])
            if spec and (spec.origin is None or (spec.has_location and is_user_file(spec.origin))):
                modules.append(import_module(name))
    return modules


def _is_native_method(member: Any, owner: type) -> bool:
    return type(member) in (MethodDescriptorType, WrapperDescriptorType) and member.__objclass__ is owner


def _is_framework(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _FRAMEWORKS


def is_user_file(file: str) -> bool:
    return not (file.startswith(_LIBRARY_PREFIXES) or "site-packages" in file or "dist-packages" in file)


def _get_package_directory(module: ModuleType) -> str | None:
    return next((f"{directory}/" for directory in vars(module).get("__path__", ())), None)


@cache
def _digest_source_file(file: str | None) -> str:
    with suppress(OSError):
        if file and file.endswith(".py"):
            return digest_bytes(Path(file).read_bytes()).hex()
    return ""


def _describe_constant(constant: object, texts: set[str]) -> object:
    if isinstance(constant, CodeType):
        return analyze_code(constant).digest
    if isinstance(constant, (tuple, frozenset)):
        items = [repr(_describe_constant(item, texts)) for item in constant]
        return items if isinstance(constant, tuple) else sorted(items)
    if isinstance(constant, str):
        texts.add(constant)
    return constant
