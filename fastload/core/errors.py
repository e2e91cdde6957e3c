"""The exceptions that fastload raises. A message names the file or sample and the cause."""

__all__ = [
    "BadSamplesError",
    "CacheError",
    "FastloadError",
    "MissingDependencyError",
    "RandomnessError",
    "SourceError",
    "StaleCacheError",
]


class FastloadError(Exception):
    """The base class of fastload's exceptions. Invalid arguments raise ValueError or TypeError instead.

    The message names the file or sample and the cause. The command line prints it without a traceback.
    """


class MissingDependencyError(FastloadError, ModuleNotFoundError):
    """A feature needs an optional package that is not installed. The message has the install command.

    Attributes:
        name: The name of the missing module, such as "cv2".
    """


class SourceError(FastloadError):
    """An annotation file or an image is missing or invalid, or a dataset raised while its cache was built.

    The message names the file or sample.
    """


class BadSamplesError(SourceError):
    """Some samples are invalid. The message has one line for each problem.

    Args:
        problems: A description of each problem, which names its file or sample.

    Attributes:
        problems: The descriptions, each joined into one line.
    """

    def __init__(self, problems: list[str]) -> None:
        self.problems = [" ".join(problem.splitlines()) for problem in problems]
        super().__init__(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        advice = f"{len(self.problems):,} problems. Repair them, or leave those samples out with --skip-bad:"
        return "\n  ".join([advice, *self.problems])


class CacheError(FastloadError):
    """A cache is missing, unfinished, corrupt or of an unsupported format, or cannot be written.

    The message names the cache's path and, where there is one, the command that repairs it.
    """


class StaleCacheError(CacheError):
    """A source file has changed since the cache was built. Run `fastload build-cache` again to update it."""


class RandomnessError(FastloadError):
    """A dataset returns different samples for the same index, so a cache would keep only one variant.

    Move the random step out of the cached code, for example to the `transform` argument of `CachedDataset`.

    Attributes:
        behaviour: A description of how the sample varies, which adapters use in their own messages.
    """

    behaviour = "has changed"
