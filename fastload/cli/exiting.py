import atexit
import gc

__all__ = ["skip_gc_at_exit"]


def skip_gc_at_exit() -> None:
    """Skip the garbage collection at exit, which takes a tenth of a short command's run time.

    Do not call this in a command that runs user code, whose finalizers may depend on that collection.
    """
    atexit.register(gc.freeze)
