"""Detection of random draws during a load, by comparing generator states before and after it."""

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from operator import ne
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from fastload.introspection.dependency_graph import Path, describe_path
from fastload.introspection.replacements import unwrap_replacement

__all__ = ["RandomGenerators", "requests_os_entropy"]


class _StateAccessors(NamedTuple):
    snapshot_state: Callable[[], object]
    """Returns a value that changes with every draw and supports `==`."""
    get_state: Callable[[], object]
    set_state: Callable[[Any], object]


class RandomGenerators:
    """The global generators of Python, NumPy and torch, and the `private` ones that a dataset can reach."""

    def __init__(self, private: Mapping[Path, object]) -> None:
        generators = {
            "Python's random module": vars(random)["_inst"],
            "NumPy's global generator": np.random.mtrand._rand,
        }
        if torch := sys.modules.get("torch"):
            generators["torch's global generator"] = torch.default_generator
        for path, generator in private.items():
            is_known = any(generator is other for other in generators.values())
            if not (is_known or isinstance(generator, random.SystemRandom)):  # SystemRandom has no state.
                generators[f"the generator at {describe_path(path)}"] = generator
        self._names, self._accessors = list(generators), list(map(_create_accessors, generators.values()))

    def snapshot_states(self) -> list[object]:
        """Return the argument for `find_used_since`."""
        return [accessors.snapshot_state() for accessors in self._accessors]

    def find_used_since(self, snapshot: list[object]) -> str | None:
        """Return the name of the first generator whose state differs from `snapshot`, or None."""
        current = self.snapshot_states()
        return None if current == snapshot else next(compress(self._names, map(ne, current, snapshot)))

    def save_states(self) -> list[object]:
        """Return the argument for `restore_states`."""
        return [accessors.get_state() for accessors in self._accessors]

    def restore_states(self, states: Sequence[object]) -> None:
        for accessors, state in zip(self._accessors, states, strict=True):
            accessors.set_state(state)

    @contextmanager
    def preserve_states(self) -> Iterator[None]:
        """Undo the draws of the `with` block, unless another thread is also drawing."""
        states, snapshot = self.save_states(), self.snapshot_states()
        try:
            yield
        finally:
            if self.find_used_since(snapshot) and not self.are_in_use_elsewhere():
                self.restore_states(states)

    def are_in_use_elsewhere(self, seconds: float = 0.005) -> bool:
        """Return whether another thread draws from a generator within `seconds`."""
        if threading.active_count() == 1:
            return False
        snapshot = self.snapshot_states()
        time.sleep(seconds)
        return self.find_used_since(snapshot) is not None


def requests_os_entropy(load: Callable[[], object]) -> bool:
    """Run `load`, and return whether it requested entropy from the OS, as `default_rng()` does."""
    has_requested = False

    def inspect_call(frame: FrameType, event: str, function: object) -> None:
        nonlocal has_requested
        if event == "call" and frame.f_code is unwrap_replacement(random.Random.seed).__code__:
            has_requested |= frame.f_locals.get("a") is None
        elif event == "c_call" and function is unwrap_replacement(os.urandom):
            caller: FrameType | None = frame
            while caller and caller.f_globals.get("__name__") in ("random", "secrets"):
                caller = caller.f_back
            has_requested |= caller is None or not _calls_seeded_random_state(caller)

    if sys.getprofile() is not None:  # An active profiler cannot be restored after it is replaced.
        load()
        return False
    sys.setprofile(inspect_call)
    try:
        load()
    finally:
        sys.setprofile(None)
    return has_requested


def _calls_seeded_random_state(frame: FrameType) -> bool:
    """Return whether `frame` is calling `RandomState(seed)`, which requests entropy and discards it."""
    argument_count = frame.f_code.co_code[frame.f_lasti + 1]
    return "RandomState" in frame.f_code.co_names and argument_count > 0


def _create_accessors(generator: Any) -> _StateAccessors:
    if isinstance(generator, random.Random):
        return _StateAccessors(generator.getstate, generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        # Unlike the bit generator's state, this includes the cached second value of a normal draw.
        get_state = partial(generator.get_state, legacy=False)
        return _StateAccessors(lambda: _make_comparable(get_state()), get_state, generator.set_state)
    if hasattr(generator, "get_state"):  # It is a `torch.Generator`.
        return _StateAccessors(
            lambda: generator.get_state().numpy().tobytes(), generator.get_state, generator.set_state
        )
    bit_generator = getattr(generator, "bit_generator", generator)
    seed_sequence = getattr(bit_generator, "seed_seq", None)  # `spawn` advances this and not the state.
    return _StateAccessors(
        lambda: (_make_comparable(bit_generator.state), getattr(seed_sequence, "n_children_spawned", 0)),
        lambda: bit_generator.state,
        partial(setattr, bit_generator, "state"),
    )


def _make_comparable(state: object) -> object:
    """Return the values of a NumPy state dict with arrays as bytes, so that `==` returns a bool."""
    if isinstance(state, dict):
        return list(map(_make_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
