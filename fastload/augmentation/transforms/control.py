"""Transforms that decide whether other steps run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fastload.augmentation.pipeline import Step, StepContext, Transform, apply_to_groups, run_steps
from fastload.augmentation.plan import Plan
from fastload.augmentation.random_stream import RandomStream
from fastload.augmentation.transforms.arguments import check_non_negative, check_probability, parse_steps

__all__ = ["RandomApply", "RandomChoice", "UntilEpoch", "list_all_steps"]

Steps = Step | Sequence[Step]
StepT = TypeVar("StepT")


@dataclass
class RandomApply(Transform):
    """Run `steps` on a share of the samples.

    Args:
        steps: One step or a list of steps.
        p: The probability that they run on a sample.
    """

    steps: Steps
    p: float = 0.5

    def __post_init__(self) -> None:
        self.steps = self._steps = parse_steps(self.steps)
        check_probability("p", self.p)

    def list_nested_steps(self) -> Sequence[Step]:
        return self._steps

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        return _run_branches(plan, random.draw_flags(self.p), [[], self._steps], random, context)


@dataclass
class RandomChoice(Transform):
    """Run one of several alternatives on each sample.

    Args:
        choices: The alternatives, each one step or a list of steps.
        weights: Their relative probabilities. By default they are equal.
    """

    choices: Sequence[Steps]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self.choices = self._branches = [parse_steps(choice) for choice in self.choices]
        weights = np.ones(len(self.choices)) if self.weights is None else np.array(self.weights, float)
        if weights.shape != (len(self.choices),) or not weights.sum() > 0 or weights.min() < 0:
            raise ValueError(
                f"RandomChoice needs at least one choice and one non-negative weight for each, got "
                f"{len(self.choices)} choices and weights={self.weights!r}"
            )
        self._thresholds = weights.cumsum()[:-1] / weights.sum()

    def list_nested_steps(self) -> Sequence[Step]:
        return [step for branch in self._branches for step in branch]

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        choices = self._thresholds.searchsorted(random.draw_uniform()[:, 0], "right")
        return _run_branches(plan, choices, self._branches, random, context)


@dataclass
class UntilEpoch(Transform):
    """Run `steps` while the loader's epoch, counted from 0, is below `epoch`.

    Args:
        epoch: The first epoch without `steps`.
        steps: One step or a list of steps.
        afterwards: What runs in their place from `epoch` on.
    """

    epoch: int
    steps: Steps
    afterwards: Steps = ()

    def __post_init__(self) -> None:
        check_non_negative(epoch=self.epoch)
        self.steps, self.afterwards = self._branches = parse_steps(self.steps), parse_steps(self.afterwards)

    def list_nested_steps(self) -> Sequence[Step]:
        return [*self._branches[0], *self._branches[1]]

    def apply(self, plan: Plan, random: RandomStream, context: StepContext) -> Plan:
        return run_steps(plan, self._branches[context.epoch >= self.epoch], random, context)


def list_all_steps(steps: Iterable[StepT]) -> list[StepT | Step]:
    """Return `steps` with all steps that are nested in them."""
    all_steps: list[StepT | Step] = []
    for step in steps:
        all_steps += [
            step,
            *(list_all_steps(step.list_nested_steps()) if isinstance(step, Transform) else ()),
        ]
    return all_steps


def _run_branches(
    plan: Plan,
    choices: NDArray[np.bool_ | np.int64],
    branches: Sequence[Sequence[Step]],
    random: RandomStream,
    context: StepContext,
) -> Plan:
    def run_branch(choice: int, samples: NDArray[np.intp], part: Plan) -> Plan:
        return run_steps(part, branches[choice], random.select(samples).derive(choice), context)

    return apply_to_groups(plan, choices, run_branch)
