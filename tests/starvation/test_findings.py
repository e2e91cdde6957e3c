"""Findings in the traces of simulated jobs."""

import numpy as np
import pytest
from simulated_time import list_finding_kinds, report_job

from fastload.starvation.columns import COLUMNS, FIRST
from fastload.starvation.pauses import PauseFilter
from fastload.starvation.report import make_report
from fastload.starvation.steps import StepReducer

STEPS = np.arange(600)


def draw_noisy_times(rng, seconds, ranks=1, sigma=0.1, steps=600):
    return seconds * rng.lognormal(0, sigma, (ranks, steps))


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_noisy_run_has_no_finding(tmp_path, seed):
    rng = np.random.default_rng(seed)
    ranks, steps, sigma = rng.choice([1, 2, 8]), rng.choice([30, 200, 1000, 6000]), rng.uniform(0.02, 0.15)
    wait = draw_noisy_times(rng, 0.002, ranks, 0.7, steps) + 0.2 * (rng.random((ranks, steps)) < 0.001)
    forward = draw_noisy_times(rng, 0.1, ranks, sigma, steps) * (1 + 2 * (rng.random(steps) < 0.01))
    wait[:, 0], forward[:, :3] = 5, 1  # Workers start, and kernels are chosen.

    def memory(step):
        host = 2e9 + 1e9 * min(step / steps * 8, 1) + rng.normal(0, 5e7)
        return {"host": int(host), "device": 10**9, "retries": int(step > 20), "major_faults": 500 + step}

    report = report_job(
        tmp_path, wait, forward, draw_noisy_times(rng, 0.2, ranks, sigma, steps), memory=memory
    )
    assert (report.verdict, report.findings) == ("not_input_bound", [])


def test_the_jobs_ratio_takes_the_slowest_rank_at_each_step(tmp_path):
    report = report_job(tmp_path, [0.1 * (rank == STEPS % 4) for rank in range(4)], 0.1)
    assert report.input_bound_ratio == pytest.approx(0.5)
    assert report.rank_ratios == pytest.approx(dict.fromkeys(range(4), 0.125), abs=0.001)
    assert list_finding_kinds(report) == ["input_bound", "straggler"]
    assert all(f"rank {rank} 1" in report.findings[1].evidence for rank in range(4))


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("slow", ["wait", "forward", "backward"])
def test_straggler_and_its_cause_are_reported(tmp_path, rng, ranks, slow):
    times = {
        "wait": draw_noisy_times(rng, 0.002, ranks),
        "forward": draw_noisy_times(rng, 0.1, ranks),
        "backward": draw_noisy_times(rng, 0.1, ranks),
    }
    times[slow][1] += 0.1
    report = report_job(tmp_path, *times.values())
    assert list_finding_kinds(report) == ["input_bound"] * (slow == "wait") + ["straggler"]
    assert report.findings[-1].rank == 1
    assert ("Input made it late" in report.findings[-1].evidence) == (slow == "wait")


def test_stragglers_in_different_step_ranges(tmp_path, rng):
    wait, forward = draw_noisy_times(rng, 0.002, 4), draw_noisy_times(rng, 0.2, 4)
    wait[3, :300] += 0.2
    forward[1, 300:] += 0.2
    stragglers = {
        finding.rank: finding
        for finding in report_job(tmp_path, wait, forward).findings
        if finding.kind == "straggler"
    }
    assert sorted(stragglers) == [1, 3]
    assert (stragglers[3].step, stragglers[1].step) == pytest.approx((1, 301), abs=8)
    assert "Input made" in stragglers[3].evidence
    assert "Its compute made" in stragglers[1].evidence


@pytest.mark.parametrize("steps", [100, 600, 20_000])
@pytest.mark.parametrize("phase", ["input wait", "forward", "backward"])
def test_sudden_slowdown_reports_step_and_phase(tmp_path, rng, phase, steps):
    times = {name: draw_noisy_times(rng, 0.05, steps=steps) for name in ("input wait", "forward", "backward")}
    times[phase][:, int(0.63 * steps) :] += 0.1
    (finding,) = (
        finding for finding in report_job(tmp_path, *times.values()).findings if finding.kind != "input_bound"
    )
    assert (finding.kind, finding.step) == ("slowdown", pytest.approx(0.63 * steps + 1, abs=1 + steps / 1000))
    assert f"What grew: {phase} by" in finding.evidence


def test_a_gradual_slowdown(tmp_path, rng):
    (finding,) = report_job(
        tmp_path, 0.001, draw_noisy_times(rng, 0.1), draw_noisy_times(rng, 0.1) * (1 + STEPS / 600)
    ).findings
    assert (finding.kind, finding.step) == ("slowdown", None)
    assert "drift" in finding.evidence
    assert "What grew: backward by" in finding.evidence


def test_speedup_is_not_a_finding(tmp_path, rng):
    assert (
        report_job(tmp_path, 0.001, draw_noisy_times(rng, 0.1) * np.where(STEPS < 200, 3, 1)).findings == []
    )


def test_unstable_steps(tmp_path, rng):
    slowdown_factors = np.repeat(rng.choice([1, 3], 20), 30)
    assert list_finding_kinds(report_job(tmp_path, 0.001, draw_noisy_times(rng, 0.1) * slowdown_factors)) == [
        "unstable"
    ]


@pytest.mark.parametrize(
    ("name", "per_step", "phrase"),
    [
        ("retries", 1, "allocator"),
        ("swap", 10**7, "swap"),
        ("major_faults", 5000, "page faults"),
        ("swap", 0, None),
    ],
)
def test_slowdown_reports_memory_pressure(tmp_path, rng, name, per_step, phrase):
    forward = draw_noisy_times(rng, 0.5) * np.where(STEPS < 300, 1, 5)
    report = report_job(tmp_path, 0.001, forward, memory=lambda step: {name: per_step * max(step - 300, 0)})
    assert list_finding_kinds(report) == ["slowdown"] + ["memory_pressure"] * bool(phrase)
    assert all((phrase or "did not rise") in finding.evidence for finding in report.findings)
    assert all(finding.step == pytest.approx(300, abs=2) for finding in report.findings)


@pytest.mark.parametrize("name", ["host", "device"])
def test_memory_leak_is_reported(tmp_path, rng, name):
    def memory(step):
        return {name: int(2e9 + 2e6 * step + rng.normal(0, 2e7))}

    (finding,) = report_job(tmp_path, 0.001, draw_noisy_times(rng, 0.1), memory=memory).findings
    assert finding.kind == "memory_growth"
    assert finding.evidence.lower().startswith(name)


@pytest.mark.parametrize("get_growth", [lambda step: step % 100, lambda step: 100 * (step > 300)])
def test_released_or_one_time_allocation_is_not_a_leak(tmp_path, rng, get_growth):
    report = report_job(
        tmp_path,
        0.001,
        draw_noisy_times(rng, 0.1),
        memory=lambda step: {"host": 10**9 + 10**7 * get_growth(step)},
    )
    assert report.findings == []


def test_slowdown_after_slow_start(tmp_path, rng):
    time_factors = np.select([STEPS < 150, STEPS < 400], [5, 1], 2)
    (finding,) = report_job(tmp_path, 0.001, draw_noisy_times(rng, 0.1) * time_factors).findings
    assert (finding.kind, finding.step) == ("slowdown", 401)


@pytest.mark.parametrize(("ranks", "alone"), [(2, 0), (4, 0), (4, 3)])
@pytest.mark.parametrize("between_epochs", [False, True])
def test_a_rank_that_validates_alone(rng, ranks, alone, between_epochs):
    block = np.zeros((ranks, 600, len(COLUMNS)))
    edge, wait, _, forward, backward, update, sync, _, _ = np.moveaxis(block, 2, 0)
    wait[:], forward[:], backward[:] = draw_noisy_times(rng, 0.1, ranks, 0.001), 0.04, 0.06
    sync[np.arange(ranks) != alone, 100::100] = 30
    if between_epochs:
        edge[:, ::100] = FIRST
    else:
        update[alone, 99::100] = 30
    (reducer := StepReducer(list(range(ranks)))).add(
        np.stack([PauseFilter().filter_rows(rows) for rows in block])
    )
    report = make_report(reducer.build_timeline("cpu"))
    assert (report.input_bound_ratio, list_finding_kinds(report)) == (
        pytest.approx(0.5, abs=0.01),
        ["input_bound"],
    )
