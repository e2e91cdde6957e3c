"""Adapters reach the cache only through `fastload.cache.adapter_api`."""

import ast
from pathlib import Path

import fastload.adapters


def test_adapters_import_one_module_of_cache_and_storage():
    modules = set()
    for path in Path(fastload.adapters.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                modules.add(node.module)
            elif isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
    cache_modules = {name for name in modules if name.startswith(("fastload.cache", "fastload.storage"))}
    assert cache_modules == {"fastload.cache.adapter_api"}
