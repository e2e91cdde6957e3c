"""Real programs. Their stalls are large, so that a busy machine cannot change an answer."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from generated_coco import run_command
from simulated_time import list_finding_kinds

from fastload.starvation.sources import read_run

PROLOGUE = """
import multiprocessing, os, queue, sys, threading, time
import torch
from torch.utils.data import DataLoader

multiprocessing.set_start_method("fork", force=True)  # Most of these programs have no main guard.

class SlowDataset:
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(4)

model = torch.nn.Linear(4, 1)

def train(batch, seconds=0):
    time.sleep(seconds)
    model(batch).sum().backward()
"""


@pytest.fixture
def watch(tmp_path):
    def start(*command, code=None, **kwargs):
        if code:
            (tmp_path / "train.py").write_text(PROLOGUE + textwrap.dedent(code))
        args = [
            "-m",
            "fastload",
            "watch",
            "--trace",
            "traces",
            "--",
            *(command or [sys.executable, "train.py"]),
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, *args], cwd=tmp_path, text=True, start_new_session=True, **pipes, **kwargs
        )

    return start


def wait_for_exit(process, code=0, text=""):
    output, errors = process.communicate(text, timeout=120)
    assert process.returncode == code, errors
    return output, errors


def test_a_shell_script_with_training_and_validation(watch, tmp_path):
    code = """
    training, validation = DataLoader(SlowDataset(10, 0), num_workers=1), DataLoader(SlowDataset(15, 0.03))
    for epoch in range(2):
        assert type(iter(training)).__module__.startswith("torch")
        for batch in training:
            train(batch, 0.03)
        for batch in validation:
            with torch.no_grad():
                model(batch)
        time.sleep(0.5)
    print(input())
    print("a warning", file=sys.stderr)
    sys.exit(7)
    """
    output, errors = wait_for_exit(
        watch("sh", "-c", f"true && {sys.executable} train.py", code=code), 7, "typed\n"
    )
    assert (output, errors.split("\n\n")[0]) == ("typed\n", "a warning")
    report = read_run(tmp_path / "traces").report
    assert errors.endswith(f"{report}\n")
    assert (report.steps, report.validation.steps) == (20, 30)
    assert report.steady_ratio < 0.3 < 0.7 < report.validation.input_bound_ratio
    assert report.seconds - report.startup_seconds < 1.2


def test_forkserver_workers_are_not_counted_as_ranks(watch, tmp_path):
    code = """
    if __name__ == "__main__":
        multiprocessing.set_start_method("forkserver", force=True)
        for batch in DataLoader(SlowDataset(20, 0.08), num_workers=1):
            train(batch, 0.01)
    """
    wait_for_exit(watch(code=code))
    report = read_run(tmp_path / "traces").report
    assert (report.steps, report.validation, len(list((tmp_path / "traces").iterdir()))) == (20, None, 1)
    assert report.steady_ratio > 0.5


PREFETCHERS = """
import fastload

def prefetch_on_thread(loader):
    ready = queue.Queue(2)
    threading.Thread(target=lambda: [ready.put(batch) for batch in loader] + [ready.put(None)]).start()
    time.sleep(0.1)
    while (batch := ready.get()) is not None:
        yield batch

for batch in {}:
    train(batch, 0.04)
"""


@pytest.mark.parametrize(
    "loader",
    [
        "fastload.DevicePrefetcher(DataLoader(SlowDataset(20, 0.02), num_workers=1), 'cpu')",
        "fastload.StarvationDetector(fastload.DevicePrefetcher(iter(DataLoader(SlowDataset(20, 0.02)))), "
        "trace='traces')",
        "prefetch_on_thread(DataLoader(SlowDataset(20, 0.02)))",
    ],
)
def test_a_wait_that_a_prefetcher_hides_is_not_counted(watch, tmp_path, loader):
    wait_for_exit(watch(code=PREFETCHERS.format(loader)))
    report = read_run(tmp_path / "traces").report
    assert (report.steps, report.validation) == (20, None)
    assert report.steady_ratio < 0.15


def test_two_loaders_in_one_step_on_a_thread(watch, tmp_path):
    code = """
    def main():
        for first, second in zip(DataLoader(SlowDataset(20, 0.02)), DataLoader(SlowDataset(21, 0.02))):
            train(first + second, 0.04)
    threading.Thread(target=main).start()
    """
    wait_for_exit(watch(code=code))
    report = read_run(tmp_path / "traces").report
    assert (report.steps, report.validation) == (38, None)  # Its first step shows that the thread trains.
    assert 0.3 < report.steady_ratio < 0.6


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, None)]
)
def test_a_signal_reaches_the_program_and_leaves_a_trace(watch, tmp_path, number, code):
    process = watch(
        code="""
        for step, batch in enumerate(DataLoader(SlowDataset(10**6, 0.01))):
            if step == 10:
                time.sleep(1.5)
                print("ready", flush=True)
        """
    )
    assert process.stdout.readline() == "ready\n"
    (os.killpg if code is None else os.kill)(process.pid, number)
    _, errors = wait_for_exit(process, code or -number)
    assert ("fastload watch\n" in errors) == bool(code)
    assert read_run(tmp_path / "traces").report.steps >= 10


def test_shadowed_sitecustomize_still_runs(watch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = 1")
    code = "import sys, sitecustomize; print(sitecustomize.mine, 'fastload' in sys.modules)"
    output, errors = wait_for_exit(
        watch(sys.executable, "-c", code, env={**os.environ, "PYTHONPATH": "site"})
    )
    assert (output, "No step was measured" in errors) == ("1 False\n", True)
    assert "cannot run ./absent" in wait_for_exit(watch("./absent"), 127)[1]


def test_real_memory_leak_is_reported(tmp_path):
    code = """
    import fastload, time
    detector, kept = fastload.StarvationDetector(range(150), trace="traces"), []
    for _ in detector:
        kept.append(b"x" * 3_000_000)
        time.sleep(0.03)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, check=True)
    assert "memory_growth" in list_finding_kinds(read_run(tmp_path / "traces").report)


RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
slow, is_late = sys.argv[1], dist.get_rank() == 1
network = torch.nn.Sequential(model, torch.nn.BatchNorm1d(1))
model = network if slow == "without DDP" else torch.nn.parallel.DistributedDataParallel(network)
if slow == "backward" and is_late:
    network[0].weight.register_hook(lambda _: time.sleep(0.06))
for batch in DataLoader(SlowDataset(50, 0.03 * (slow == "loader" and is_late)), 2):
    train(batch, 0.02 + 0.06 * (slow == "without DDP" and is_late))
    if slow == "without DDP":
        dist.all_reduce(network[0].weight.grad)
dist.destroy_process_group()
time.sleep(0.5)  # torch can abort if gloo's thread frees its last work while Python exits.
"""


@pytest.mark.parametrize("slow", ["loader", "backward", "without DDP"])
def test_torchrun_names_the_slow_rank_and_its_cause(watch, tmp_path, slow):
    torchrun = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    kwargs = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py", slow]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    wait_for_exit(watch(sys.executable, "-m", *torchrun, *kwargs, code=RANKS, env=environment))
    report = read_run(tmp_path / "traces").report
    assert list_finding_kinds(report) == ["input_bound"] * (slow == "loader") + ["straggler"]
    assert report.findings[-1].rank == 1
    assert ("Input made it late" in report.findings[-1].evidence) == (slow == "loader")


def test_compiled_step_with_persistent_validation_iterator(watch, tmp_path):
    code = """
    import warnings, torch.distributed as dist
    warnings.filterwarnings("error", ".*Dynamo does not know")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
    step = torch.compile(lambda batch: model(batch).sum().backward(), backend="eager")
    validation = iter(DataLoader(SlowDataset(100, 0)))
    for epoch in range(2):
        for number, batch in enumerate(DataLoader(SlowDataset(20, 0), 2)):
            step(batch)
            if number == 5:
                [next(validation) for _ in range(15)]
        next(validation)
    dist.destroy_process_group()
    time.sleep(0.5)
    """
    wait_for_exit(watch(code=code, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}))
    report = read_run(tmp_path / "traces").report
    assert (report.steps, report.validation.steps) == (20, 31)


@pytest.mark.parametrize("decoder", ["cpu", "dali"])
def test_a_detection_loader_is_counted_once(watch, tmp_path, dataset, decoder):
    if decoder == "dali":  # It has a prefetcher inside, as on a GPU.
        pytest.importorskip("nvidia.dali")
    code = f"""
    from fastload import DetectionDataset, DetectionLoader
    for _ in DetectionLoader(DetectionDataset({str(dataset.path)!r}), 1, decoder={decoder!r}):
        train(torch.ones(4), 0.02)
    """
    wait_for_exit(watch(code=code))
    report = read_run(tmp_path / "traces").report
    assert (report.steps, report.validation) == (10, None)


@pytest.mark.parametrize("exit_code", [0, 7])
@pytest.mark.parametrize("failure", ["full disk", "closed pipe"])
def test_exit_code_survives_an_unwritable_report(failure, exit_code):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "fastload", "watch", "--", "sh", "-c", f"exit {exit_code}"]
    with open("/dev/full", "w") as full_device, open(write_end, "w") as closed_pipe:
        stderr = full_device if failure == "full disk" else closed_pipe
        assert subprocess.run(command, stderr=stderr).returncode == exit_code


def test_exit_code_survives_an_error_in_the_report(monkeypatch):
    monkeypatch.setattr("fastload.starvation.traces.reader.read_trace", lambda *_: 1 / 0)
    result = run_command("watch", "--", "sh", "-c", "exit 7")
    assert (result.exit_code, "failed with ZeroDivisionError" in result.stderr) == (7, True)


def test_every_collective_is_timed_as_sync(watch, tmp_path):
    code = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank, tensor = dist.get_rank(), torch.ones(2)
    tensors = [torch.ones(2), torch.ones(2)]
    collectives = [
        lambda: dist.gather(tensor, None if rank else tensors),
        lambda: dist.scatter(tensor, tensors if rank else None, src=1),
        lambda: dist.all_to_all_single(tensors[0], tensor),
        lambda: dist.send(tensor, 0) if rank else dist.recv(tensor, 1),
        dist.monitored_barrier,
    ]
    for collective, batch in zip(collectives, DataLoader(SlowDataset(9, 0))):
        train(batch, 0.6 * rank)
        collective()
    iter(DataLoader(SlowDataset(9, 0)))
    dist.destroy_process_group()
    time.sleep(0.5)
    """
    torchrun = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    wait_for_exit(watch(sys.executable, "-m", *torchrun, *arguments, code=code, env=environment))
    (path,) = (tmp_path / "traces").glob("*rank0*")
    lines = map(json.loads, path.read_text().splitlines())
    sync = [value for line in lines for value in line.get("columns", {}).get("sync", [])]
    assert sum(microseconds > 100_000 for microseconds in sync[-4:]) == 4
    assert len(sync) == 5


def test_optimizer_hook_does_not_break_a_compiled_graph(watch, tmp_path):
    code = """
    class SignOptimizer(torch.optim.Optimizer):
        def step(self):
            model.weight.data.sub_(model.weight.grad.sign())

    optimizer = SignOptimizer(model.parameters(), {})
    step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    for batch in DataLoader(SlowDataset(8, 0)):
        train(batch)
        step()
    """
    wait_for_exit(watch(code=code))
    assert read_run(tmp_path / "traces").report.steps == 8
