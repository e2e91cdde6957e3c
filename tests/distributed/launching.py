"""Real torchrun launchers on loopback, one for each node."""

import socket
import subprocess
import sys


def run_torchrun(node_count, ranks_per_node, get_args, timeout=240):
    """Run `get_args(node)` on each node. Return the launchers' exit codes and their combined output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={node_count}",
        f"--nproc-per-node={ranks_per_node}",
    ]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*launcher, f"--node-rank={node}", *map(str, get_args(node))], **pipes)
        for node in range(node_count)
    ]
    try:
        output = "".join(process.communicate(timeout=timeout)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    return [process.returncode for process in processes], output
