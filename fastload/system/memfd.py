"""Linux's `memfd_create`, called through libc because conda's Python lacks `os.memfd_create`."""

import ctypes
import errno
import os
import sys

__all__ = ["create_memory_file", "has_memory_files"]

_MFD_CLOEXEC = 1
_library = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def has_memory_files() -> bool:
    return hasattr(_library, "memfd_create")


def create_memory_file(name: str) -> int:
    """Create an anonymous file and return its descriptor. Raise OSError if that is unsupported or fails."""
    if not (_library and has_memory_files()):
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    if (descriptor := int(_library.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor
