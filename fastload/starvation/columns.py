"""The layout of the rows that a timer records. Traces store these names and bit values."""

__all__ = ["COLUMNS", "CONTINUED", "FIRST", "INTERRUPTED", "LAST", "SPLIT", "UNCERTAIN"]

COLUMNS = ("edge", "wait", "host_wait", "forward", "backward", "update", "sync", "optimizer", "outside")
"""The values of one row. `edge` holds the bits below, and the other columns are seconds.

`forward` is all work before the backward pass. `optimizer` runs from the backward pass to the end of the
optimizer's step, and `update` is what follows. `outside` is time between two passes over the loader.
"""

FIRST = 1
"""The row begins a pass over the loader."""
LAST = 2
"""The row ends a pass over the loader."""
CONTINUED = 4
"""The row has no batch of its own, and belongs to the previous step."""
SPLIT = 8
"""The row directly follows a backward pass of the same step."""
UNCERTAIN = 16
"""The timer could not determine whether the row's work is training."""
INTERRUPTED = 32
"""The next batch came from another iterator."""
