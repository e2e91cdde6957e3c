"""Python runs this at start-up, because `fastload watch` puts its directory first on PYTHONPATH.

It imports fastload only in a process that imports a loader, and may run under any Python 3.
"""

import importlib
import os
import sys


class _PatchingFinder:
    """A finder that patches a module of loaders once that has been imported."""

    def __init__(self) -> None:
        self._module_names = {
            "torch.utils.data.dataloader",
            "fastload.detection.loading.loader",
            "fastload.starvation.detector",
            "fastload.transfer.prefetcher",
        }
        self._has_failed = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._module_names:
            return None
        from importlib.util import find_spec

        self._module_names.remove(name)
        try:
            spec = find_spec(name)
        finally:
            self._module_names.add(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                if vars(module)["__name__"] == name:  # A zip file's modules share a loader.
                    self._patch_module(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec

    def _patch_module(self, module: object) -> None:
        try:
            importlib.import_module("fastload.watch.patches").patch_module(module)
        except Exception as error:
            if not self._has_failed:
                reason = f"{type(error).__name__}: {error}"
                print(f"fastload watch: cannot measure {sys.executable} ({reason})", file=sys.stderr)
            self._has_failed = True


def _import_shadowed_sitecustomize() -> None:
    directory, this_module = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != directory]
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PatchingFinder())  # type: ignore[arg-type]
    _import_shadowed_sitecustomize()
