import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from generated_coco import assert_command_fails, run_command
from simulated_time import list_finding_kinds, write_job

from fastload.starvation.sources import read_run

EPOCH_LENGTH = 1000


def format_clock(seconds):
    minutes, seconds = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes:02}:{seconds:02}"
    )


def format_line(log_format, time, data, step, origin=0):
    """As the framework logs it after `step` steps, in a process that began at `origin`."""
    epoch, index = divmod(step - 1, EPOCH_LENGTH)
    recent, since_origin = slice(max(step - 20, 0), step), slice(origin, step)
    in_epoch, step_seconds, wait = slice(epoch * EPOCH_LENGTH, step), time[recent].mean(), data[recent].mean()
    if log_format.startswith("mmdet 2") and index < 20:  # The runner sleeps for 2 s before each epoch.
        step_seconds, wait = step_seconds + 2 / (index + 1), wait + 2 / (index + 1)
    values = {"lr": 0.02, "loss": float("nan"), "time": step_seconds, "data_time": wait, "memory": 4000}
    if log_format == "mmengine":
        return (
            f"01/24 02:47:35 - mmengine - INFO - "
            f"Epoch(train) [{epoch + 1:2}][{index + 1:4}/{EPOCH_LENGTH}]  "
            f"lr: 2.0000e-03  eta: 1 day, 2:09:41  "
            f"time: {step_seconds:.4f}  data_time: {wait:.4f}  memory: 4000  "
            "loss: 1.5"
        )
    if log_format == "mmengine by iteration":
        return (
            f"mmengine - INFO - Iter(train) [{step:6}/90000]  "
            f"time: {step_seconds:.4f}  data_time: {wait:.4f}  loss: 1"
        )
    if log_format == "mmengine JSON":
        return json.dumps({**values, "epoch": epoch + 1, "iter": step, "step": step})
    if log_format == "mmdet 2":
        return (
            f"2020-09-30 15:35:48,266 - mmdet - INFO - "
            f"Epoch [{epoch + 1}][{index + 1}/{EPOCH_LENGTH}]\tlr: "
            f"1.000e-02, eta: 4:14:35, "
            f"time: {step_seconds:.3f}, data_time: {wait:.3f}, memory: 4000, loss: 1.7"
        )
    if log_format == "mmdet 2 JSON":
        return json.dumps({"mode": "train", "epoch": epoch + 1, "iter": index + 1, **values})
    if log_format == "maskrcnn-benchmark":
        return (
            f"trainer INFO: eta: 21:40:43  iter: {step}  loss: 7.0394 (7.4629)  "
            f"time: {np.median(time[recent]):.4f} ({time[since_origin].mean():.4f})  "
            f"data: {np.median(data[recent]):.4f} ({data[since_origin].mean():.4f})  "
            "lr: 0.000680  max mem: 4000"
        )
    if log_format == "detectron2":
        return (
            f"\x1b[32m[01/24 02:47:35 d2.utils.events]: \x1b[0m eta: 0:10:01  iter: {step - 1}  total_loss: "
            f"1.2  time: {time[origin + 2 : step].mean():.4f}  last_time: 9.0000  data_time: {wait:.4f}  "
            "last_data_time: 8.0000   lr: 0.001  max_mem: 4000M"
        )
    if log_format == "MetricLogger":
        return (
            f"Epoch: [{epoch}]  [{index:3}/{EPOCH_LENGTH}]  eta: 0:01:00  lr: 0.005000  loss: 0.5 (0.6)  "
            f"time: {step_seconds:.4f}  data: {wait:.4f}  max mem: 4000"
        )
    if log_format == "YOLOX":
        return (
            f"2024-01-24 02:47:35 | INFO | yolox.core.trainer:270 - epoch: {epoch + 1}/300, iter: "
            f"{index + 1}/{EPOCH_LENGTH}, gpu mem: 4000Mb, mem: 9.1Gb, iter_time: {step_seconds:.3f}s, "
            f"data_time: {wait:.3f}s, total_loss: 9.1, lr: 1.000e-03, size: 640, ETA: 1 day, 2:00:00"
        )
    if log_format == "detectron2 JSON":
        return json.dumps({"iteration": step - 1, "total_loss": 1.2, "time": step_seconds, "data_time": wait})
    elapsed, mean = format_clock(time[in_epoch].sum()), time[in_epoch].mean()
    if log_format == "MTR":
        return (
            f"INFO  epoch: {epoch}/30, acc_iter={step}, cur_iter={index}/{EPOCH_LENGTH}, batch_size=10, "
            f"iter_cost={mean:.2f}s, time_cost(epoch): {elapsed}/16:13, time_cost(all): 00:53/8:26:33, "
            "loss=3.8"
        )
    return (
        f"INFO  Train: {epoch + 1:4}/80 (  1%) [{index:4}/{EPOCH_LENGTH} ( 10%)]  Loss: 1.5 (1.6)  LR: "
        f"1.000e-03  Time cost: {elapsed}/10:00 [20:00/9:00:00]  Acc_iter {step:<10}  Data time: "
        f"0.00({data[in_epoch].mean():.2f})  Forward time: 0.30(0.30)  Batch time: 0.30({mean:.2f})"
    )


LOG_FORMATS = [
    *("mmengine", "mmengine by iteration", "mmengine JSON", "mmdet 2", "mmdet 2 JSON", "maskrcnn-benchmark"),
    *("detectron2", "detectron2 JSON", "MTR", "OpenPCDet", "MetricLogger", "YOLOX"),
]
OTHER_LINES = [
    "mmengine - INFO - Epoch(val) [1][ 50/625]    eta: 0:01:00  time: 9.0000  data_time: 8.0000  memory: 9",
    '{"coco/bbox_mAP": 0.3, "data_time": 8.0, "time": 9.0, "step": 1}',
    '{"mode": "val", "epoch": 1, "iter": 625, "lr": 0.02, "time": 9.0}',
    "Inference done 11/5000. Dataloading: 8.0 s/iter. Inference: 1.0 s/iter. Total: 9.0 s/iter. ETA=0:03:00",
    "Test:  [49/50]  eta: 0:00:00  model_time: 0.04 (0.04)  time: 9.0000  data: 8.0000",
    "Saving checkpoint \udcff",
]


@pytest.fixture
def report_log(tmp_path):
    def report(lines):
        (tmp_path / "log").write_text("\n".join(lines), errors="surrogateescape")
        return read_run(tmp_path / "log").report

    return report


def format_lines(log_format, time, data, steps=None, origin=0):
    return [
        format_line(log_format, time, data, step, origin) for step in steps or range(20, len(time) + 1, 20)
    ]


@pytest.mark.parametrize("log_format", LOG_FORMATS)
def test_unrelated_lines_are_ignored(report_log, log_format):
    data = 0.8 * (np.arange(3000) % 4 == 0)  # Four workers deliver in bursts, so the median is zero.
    lines = format_lines(log_format, data + 0.6, data)
    report = report_log([*OTHER_LINES, *lines[:50], *OTHER_LINES, *lines[50:], *lines[-1:]])
    assert (report.steps, report.step_seconds) == (3000, pytest.approx(0.8, abs=0.003))
    if log_format == "MTR":
        assert (report.input_bound_ratio, report.verdict, report.findings) == (None, "unknown", [])
    else:
        assert (report.input_bound_ratio, list_finding_kinds(report)) == (
            pytest.approx(0.25, abs=0.003),
            ["input_bound"],
        )


@pytest.mark.parametrize("log_format", LOG_FORMATS)
def test_jump_is_recovered_from_running_means(report_log, log_format, rng):
    time = rng.lognormal(0, 0.1, 3000) * np.where(np.arange(3000) < 2400, 0.5, 1.5)
    (finding,) = report_log(format_lines(log_format, time, np.full(3000, 0.01))).findings
    assert (finding.kind, finding.step) == ("slowdown", pytest.approx(2400, abs=50))


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_noisy_log_with_a_gap_has_no_finding(report_log, seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([600, 3000, 40_000])
    time = (
        rng.uniform(0.1, 1)
        * rng.lognormal(0, 0.3, count)
        * np.repeat(rng.lognormal(0, 0.04, count // 20), 20)
    )
    time[::EPOCH_LENGTH] += 5
    lines = format_lines(LOG_FORMATS[seed % len(LOG_FORMATS)], time, 0.02 * time)
    assert report_log(lines[:8] + lines[14:]).findings == []


@pytest.mark.parametrize("log_format", ["mmengine", "maskrcnn-benchmark", "detectron2"])
def test_a_resumed_run_replaces_the_steps_that_it_repeats(report_log, log_format):
    slow, fast, data = np.full(2000, 1.0), np.full(2000, 0.5), np.full(2000, 0.01)
    first, second = format_lines(log_format, slow, data, range(20, 1500, 20)), range(1020, 2001, 20)
    report = report_log(
        [*first, "Start training", *format_lines(log_format, fast, data, second, origin=1000)]
    )
    assert (report.steps, report.seconds, report.findings) == (2000, pytest.approx(1500), [])


@pytest.mark.parametrize("log_format", LOG_FORMATS)
def test_truncated_last_line(report_log, log_format):
    *lines, last = format_lines(log_format, np.full(200, 1.25), np.full(200, 0.25))
    for length in range(len(last)):
        report = report_log([*lines, last[:length]])
        assert report.step_seconds == pytest.approx(1.25, abs=0.01)
        assert report.input_bound_ratio in (None, pytest.approx(0.2, abs=0.005))


def test_file_without_progress_lines_is_rejected(tmp_path):
    (tmp_path / "log").write_text("\n".join(OTHER_LINES[:-1]))
    assert_command_fails(run_command("report", tmp_path / "log"), "no training progress")


def test_real_maskrcnn_benchmark(real_data):
    report = read_run(real_data / "logs/maskrcnn_benchmark.log").report
    assert (report.verdict, list_finding_kinds(report)) == ("not_input_bound", ["slowdown", "hidden_compute"])
    assert report.input_bound_ratio < 0.02
    assert re.search("drift.*backward by.*forward by", report.findings[0].evidence)


def test_real_mmengine(real_data):
    report = read_run(real_data / "logs/mmengine_8gpu.log").report
    assert (report.verdict, list_finding_kinds(report)) == ("not_input_bound", ["unstable"])
    assert "other ranks, their waits are unknown" in report.notes[0]


def test_real_mtr(real_data):
    report = read_run(real_data / "logs/mtr.log").report
    assert (report.input_bound_ratio, list_finding_kinds(report)) == (None, ["slowdown"])
    assert re.search(r"jump from 0\.56 s to 2\.\d\d s between steps 250 and 300", report.findings[0].evidence)


def test_real_mmdet_2(real_data):
    report = read_run(real_data / "logs/mmdet2.log").report
    assert (report.verdict, report.findings) == ("not_input_bound", [])
    assert "cannot tell a leak from crowded images" in report.notes[1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("ranks", [2, 16])
def test_page_is_self_contained_and_escapes_text(tmp_path, ranks):
    markup = "<script>alert(1)<!-- $x^$ &amp;"
    (log := tmp_path / markup).write_text("\n".join(format_lines("MTR", np.ones(200), np.zeros(200))))
    job = write_job(tmp_path / "job", np.full((ranks, 50), 0.1), 0.1, memory=lambda step: {"host": step})
    with next(job.iterdir()).open("a") as file:
        print(json.dumps({"type": "note", "text": markup}), file=file)
    run_command("report", log, job, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert (page.text.count(markup), page.tags.count("script"), page.tags.count("svg")) == (2, 0, 4)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert run_command("report", log, "--html", log).exit_code == 2


def test_mmengine_json_that_has_only_the_step(report_log):
    lines = format_lines("mmengine JSON", np.ones(200), np.zeros(200))
    assert report_log(re.sub(r'"iter": \d+, ', "", line) for line in lines).steps == 200


@pytest.mark.parametrize("log_format", ["MTR", "OpenPCDet"])
def test_a_run_that_resumes_in_the_middle_of_an_epoch(report_log, log_format):
    steps = [631, *range(650, 1001, 50), 1001, *range(1050, 2001, 50)]
    lines = format_lines(log_format, np.where(np.arange(2000) < 630, 0, 2.0), np.full(2000, 0.1), steps)
    report = report_log(["Start training", *lines])
    assert (report.steps, report.step_seconds, report.findings) == (1370, pytest.approx(2, abs=0.01), [])


@pytest.mark.parametrize("log_format", ["mmengine", "OpenPCDet"])
def test_short_epochs(report_log, monkeypatch, log_format):
    monkeypatch.setitem(globals(), "EPOCH_LENGTH", 20)
    steps = [step for step in range(1, 400) if step % 20 in (0, log_format == "OpenPCDet")]
    report = report_log(format_lines(log_format, np.full(400, 2.0), np.full(400, 1.0), steps))
    assert (report.steady_ratio, list_finding_kinds(report)) == (
        pytest.approx(0.5, abs=0.01),
        ["input_bound"],
    )
    assert "gaps" not in str(report)
