"""Finding the pipelines under a dataset, and the samples that they receive."""

from collections.abc import Iterator
from typing import Any, Protocol

from fastload.adapters.mmdet.framework import Compose, OuterCompose, Results
from fastload.adapters.mmdet.pipeline import Pipeline

__all__ = ["PipelineOwner", "capture_pipeline_input", "find_pipeline_owners", "replace_pipelines"]

_MAX_NESTING_DEPTH = 6


class PipelineOwner(Protocol):
    """A dataset that has its own `pipeline` attribute, which may be any callable or None."""

    pipeline: Any

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> object: ...


def find_pipeline_owners(dataset: Any) -> Iterator[PipelineOwner]:
    """Yield the pipeline owners among `dataset` and the datasets that it wraps."""
    attributes = getattr(dataset, "__dict__", {})
    if "pipeline" in attributes:
        yield dataset
    members = attributes.get("datasets")
    for inner in (
        attributes.get("dataset"),
        attributes.get("_dataset"),
        *(members if isinstance(members, (list, tuple)) else ()),
    ):
        if inner is not None:
            yield from find_pipeline_owners(inner)


def replace_pipelines(owner: PipelineOwner) -> Iterator[Pipeline]:
    """Replace the `Compose` of `owner`, and any in its steps such as `pre_transform`, with a `Pipeline`."""
    yield from _replace_composes(vars(owner), "pipeline", 0)


def _replace_composes(container: Any, key: str | int, depth: int) -> Iterator[Pipeline]:
    # mmcv's Compose is kept inside a step, which queries its random parameters. It loads no image there.
    if type(value := container[key]) is Compose or (type(value) is OuterCompose and not depth):
        container[key] = value = Pipeline(value)
    if isinstance(value, Pipeline):
        yield value
        value = value.transforms
    if depth > _MAX_NESTING_DEPTH:
        return
    if isinstance(value, list) and value and callable(value[0]):
        for index in range(len(value)):
            yield from _replace_composes(value, index, depth + 1)
    elif callable(value) and not isinstance(value, type):
        for name in list(getattr(value, "__dict__", ())):
            yield from _replace_composes(vars(value), name, depth + 1)


class _PipelineInput(BaseException):
    """Carries the pipeline's input. A dataset might catch an `Exception` and try another sample."""


def _raise_pipeline_input(results: Results) -> None:
    raise _PipelineInput(results)


def capture_pipeline_input(owner: PipelineOwner, index: int) -> Results | None:
    """Return the sample that `owner` passes to its pipeline.

    The call is intercepted, since each dataset class adds its own keys to the result of `get_data_info`.
    """
    pipeline, vars(owner)["pipeline"] = owner.pipeline, _raise_pipeline_input
    try:
        owner[index]
    except _PipelineInput as captured:
        return captured.args[0] if type(captured.args[0]) is dict else None
    finally:
        vars(owner)["pipeline"] = pipeline
    return None
