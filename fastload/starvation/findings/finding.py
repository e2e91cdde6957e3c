from dataclasses import dataclass

__all__ = ["Finding", "format_duration"]


@dataclass(frozen=True)
class Finding:
    """A problem that a run shows.

    Attributes:
        kind: An identifier such as "input_bound" or "straggler". docs/measuring.md lists them.
        evidence: The measurements that show the problem.
        next_step: The recommended action.
        step: The 1-based step at which the problem begins, or None.
        rank: The rank that has the problem, or None.
    """

    kind: str
    evidence: str
    next_step: str
    step: int | None = None
    rank: int | None = None


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 0.2 else f"{1000 * seconds:.1f} ms"
