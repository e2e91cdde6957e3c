import json
import shutil
import threading

import numpy as np
import pytest
import torch
from generated_coco import assert_command_fails, run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_time import Loader, run_loop, write_job

from fastload import StarvationDetector
from fastload.starvation.live import writer_thread
from fastload.starvation.pauses import STEP_COLUMNS
from fastload.starvation.sources import read_run
from fastload.starvation.steps import StepReducer
from fastload.starvation.traces.writer import TraceWriter

FORMAT_1 = """\
{"type":"fastload trace","format":1,"rank":0,"world_size":1,"started":100.0,"launch":""}
{"type":"loader","id":0,"name":"DataLoader","is_shuffled":true,"has_gradients":true,"trains":true}
{"type":"loader","id":1,"name":"DataLoader","is_shuffled":false,"has_gradients":false,"trains":false}
{"type":"peak","steps_ahead":1,"instances":7,"bytes":5000}
{"type":"steps","time":101.0,"device":"cuda:0","columns":{"loader":[0,0,1],"edge":[1,2,1],\
"wait":[500000,100000,300000],"forward":[100000,100000,100000],"backward":[100000,100000,0]}}
{"type":"memory","readings":{"host":1000}}
{"type":"note","text":"A note."}
"""


def read_json_report(*paths):
    return json.loads(run_command("report", *paths, "--json").stdout)


def test_format_1_is_readable(tmp_path):
    (tmp_path / "a.trace.jsonl").write_text(FORMAT_1)
    report = read_json_report(tmp_path)
    assert (report["input_bound_ratio"], report["validation"]["input_bound_ratio"]) == pytest.approx(
        (0.6, 0.75)
    )
    assert (report["device"], report["steps"], report["notes"]) == ("cuda:0", 2, ["A note."])


def test_trace_report_equals_live_report(machine, tmp_path):
    live = run_loop(
        machine, Loader(machine, wait=0.03, start=1, steps=3000), 0.01, epochs=3, trace=tmp_path
    ).to_dict()
    read = read_json_report(tmp_path)
    numbers = [name for name, value in live.items() if isinstance(value, (int, float))]
    assert [read[name] for name in numbers] == pytest.approx([live[name] for name in numbers])
    assert read["findings"] == live["findings"]


def test_training_and_validation_detectors_share_a_directory(machine, tmp_path):
    for _ in range(3):
        run_loop(machine, Loader(machine, wait=0.01), 0.09, trace=tmp_path)
        with torch.no_grad():
            run_loop(machine, Loader(machine, wait=0.09, steps=50), 0.01, trace=tmp_path)
    report = read_run(tmp_path).report
    assert (report.steps, report.validation.steps) == (60, 150)
    assert (report.input_bound_ratio, report.validation.input_bound_ratio) == pytest.approx((0.1, 0.9))


def test_latest_run_is_reported_and_overwrites_nothing(tmp_path):
    first = set(write_job(tmp_path, np.full((4, 50), 0.1), 0.1).iterdir())
    write_job(tmp_path, np.full((2, 30), 0.3), 0.1)
    assert read_json_report(tmp_path)["rank_ratios"] == pytest.approx({"0": 0.75, "1": 0.75})
    assert read_json_report(first.pop())["rank_ratios"] == pytest.approx(dict.fromkeys("0123", 0.5))


def test_missing_and_shorter_ranks(tmp_path):
    _, second, third = sorted(
        write_job(tmp_path, np.full((3, 100), 0.1), 0.1).iterdir(), key=lambda p: p.name[16:]
    )
    third.unlink()
    second.write_bytes(second.read_bytes()[:1500])
    report = read_json_report(tmp_path)
    assert (report["steps"], report["input_bound_ratio"]) == (100, pytest.approx(0.5))
    assert "Of 3 ranks, only 0, 1 left a trace" in report["notes"][0]


def test_trace_truncated_after_its_header_is_readable(tmp_path):
    (path,) = write_job(tmp_path, np.full(30, 0.1), 0.3).iterdir()
    data, counts = path.read_bytes(), set()
    for length in range(data.index(b"\n"), len(data) + 1, 7):
        path.write_bytes(data[:length])
        report = read_run(path).report
        assert report.input_bound_ratio in (None, pytest.approx(0.25))
        counts.add(report.steps)
    assert counts >= {0, 10, 20}


def test_corrupt_lines_are_reported(tmp_path):
    (path,) = write_job(tmp_path, np.full(30, 0.1), 0.3).iterdir()
    path.write_bytes(path.read_bytes().replace(b"[100000,", b"[", 1))
    assert (read_json_report(path)["steps"], "1 corrupt lines" in read_json_report(path)["notes"][0]) == (
        20,
        True,
    )


def test_empty_directory_and_newer_format_are_rejected(tmp_path):
    assert_command_fails(run_command("report", tmp_path), "contains no *.trace.jsonl")
    (tmp_path / "a.trace.jsonl").write_text(FORMAT_1.replace('"format":1', '"format":3'))
    assert_command_fails(run_command("report", tmp_path), "trace format 3")


def test_deleted_directory_stops_only_the_trace(machine, tmp_path, caplog):
    detector = StarvationDetector(Loader(machine, wait=1), trace=tmp_path / "traces")
    shutil.rmtree(tmp_path / "traces")
    assert len(list(detector)) == detector.report().steps == 20
    assert "ends here" in caplog.text


def test_blocked_write_does_not_block_the_loop(tmp_path, monkeypatch):
    write_started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(TraceWriter, "write", lambda _: (write_started.set(), released.wait(60)))
    monkeypatch.setattr(writer_thread, "_FLUSH_TIMEOUT_SECONDS", 0.01)
    detector = StarvationDetector(range(5000), trace=tmp_path)
    try:
        list(detector)
        assert write_started.wait(10)
        list(detector)
        assert detector.report().steps == 10_000
    finally:
        released.set()


def test_comparison_of_two_runs(tmp_path):
    before, after = (
        write_job(tmp_path / "a", np.full(50, 0.3), 0.1),
        write_job(tmp_path / "b", np.zeros(50), 0.1),
    )
    assert "from 75.0% to 0.0%, and steps are 4.00x as fast" in run_command("report", before, after).stdout
    assert read_json_report(before, after)["speedup"] == pytest.approx(4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6), st.integers(1, 3))
def test_rows_do_not_depend_on_block_sizes(sizes, ranks):
    steps = np.random.default_rng(0).uniform(0.01, 0.02, (ranks, sum(sizes), len(STEP_COLUMNS)))
    steps[..., 0] = np.arange(sum(sizes)) % 97 == 0
    single_block, many_blocks = StepReducer([*range(ranks)]), StepReducer([*range(ranks)])
    single_block.add(steps.copy())
    for block in np.split(steps, np.cumsum(sizes)[:-1], axis=1):
        many_blocks.add(block.copy())
    first, second = single_block.build_timeline("cpu"), many_blocks.build_timeline("cpu")
    assert len(first.steps) <= 2048
    assert first.waiting.sum() == pytest.approx(steps[..., 1].max(0)[steps[0, :, 0] == 0].sum())
    for name in ("last_step", "steps", "seconds", "waiting"):
        np.testing.assert_allclose(getattr(first, name), getattr(second, name))


def test_separately_launched_nodes_form_one_job(tmp_path):
    for node, path in enumerate(write_job(tmp_path, np.full((2, 50), 0.1), 0.1).iterdir()):
        path.write_text(path.read_text().replace('"launch":""', f'"launch":"{node}"'))
    assert sorted(read_json_report(tmp_path)["rank_ratios"]) == ["0", "1"]
