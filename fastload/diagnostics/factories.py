"""Loading of user code that a command line names: a `package.module:factory` or an mmdet config."""

import os
import re
import sys
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from fastload.core.errors import FastloadError, SourceError

__all__ = ["call_factory", "is_config_reference", "is_factory_reference"]

_FACTORY = re.compile(r"([\w.]+|.+\.py):[^\W\d][\w.]*")


def is_factory_reference(source: str) -> bool:
    return _FACTORY.fullmatch(source) is not None and not os.path.exists(source)


def is_config_reference(source: str) -> bool:
    """Return whether `source` names an mmdet config. Raise `SourceError` if it or mmdet is missing."""
    if not source.endswith(".py"):
        return False
    if not os.path.isfile(source):
        raise SourceError(f"{source} does not exist")
    try:
        import_module("mmdet.datasets")
    except (AssertionError, ImportError) as error:  # mmdet asserts the version of mmcv.
        raise SourceError(
            f"reading {source} as a config needs mmdet ({error}); "
            f"for a function in it that returns a dataset, give {source}:function"
        ) from error
    sys.path.insert(0, os.getcwd())  # The config's `custom_imports` are relative to this directory.
    return True


def call_factory(source: str) -> Any:
    """Import and call `package.module:factory` or `path/file.py:factory`, relative to the working
    directory.
    """
    location, _, name = source.rpartition(":")
    is_file = location.endswith(".py")
    sys.path.insert(0, str(Path(location).absolute().parent) if is_file else os.getcwd())
    try:
        module = _import_file(Path(location).absolute()) if is_file else import_module(location)
        return reduce(getattr, name.split("."), module)()  # type: ignore[operator]
    except FastloadError:
        raise
    except Exception as error:
        raise SourceError(f"{source} failed with {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    """Import `path` itself, also if its stem contains a dot or is the name of another module."""
    name = path.stem.replace(".", "_")
    while (module := sys.modules.get(name)) is not None:
        if Path(getattr(module, "__file__", None) or "").resolve() == path.resolve():
            return module
        name += "_"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)  # pickle finds the module's classes by this name.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
