"""Rules that derive findings from a timeline. A rule yields a finding only if its evidence is strong."""

from fastload.starvation.findings.finding import Finding
from fastload.starvation.findings.inputs import find_hidden_compute, find_input_stalls
from fastload.starvation.findings.memory import find_memory_problems
from fastload.starvation.findings.step_time import find_step_time_changes
from fastload.starvation.findings.stragglers import find_stragglers
from fastload.starvation.timeline import Timeline

__all__ = ["Finding", "collect_findings"]

_RULES = (
    find_input_stalls,
    find_stragglers,
    find_step_time_changes,
    find_hidden_compute,
    find_memory_problems,
)


def collect_findings(timeline: Timeline) -> list[Finding]:
    return [finding for rule in _RULES for finding in rule(timeline)]
