import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.test_generate import write_rows

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture
def job(endstop, tiny_folder, tmp_path, monkeypatch):
    """The command, and the lines that it writes in one process."""
    for name, value in LOOPBACK_ONLY.items():
        monkeypatch.setenv(name, value)
    source = write_rows(
        tmp_path / "in.jsonl", *({"prompt": f"row {n}", "n": 2} for n in range(800))
    )
    command = [
        "generate",
        tiny_folder,
        "--input",
        source,
        "--seed=1",
        "--max-tokens=60",
        "--stop=e",
    ]
    expected = endstop(*command).out.splitlines()
    return [sys.executable, "-m", "endstop", *command, "--output", tmp_path / "out.jsonl"], expected


def test_a_local_ray(job, tmp_path):
    command, expected = job
    subprocess.run([*command, "--ray"], check=True)
    assert (tmp_path / "out.jsonl").read_text().splitlines() == expected


def test_two_nodes_with_a_worker_killed(job, tmp_path):
    import psutil
    from ray.cluster_utils import Cluster

    (command, expected), output = job, tmp_path / "out.jsonl"
    node = {"num_cpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        with subprocess.Popen([*command, "--ray", cluster.address]) as process:
            while process.poll() is None and not (output.exists() and output.stat().st_size):
                time.sleep(0.02)
            ours = psutil.Process().children(recursive=True)
            workers = [each for each in ours if "_Worker" in " ".join(each.cmdline())]
            listening = [
                c.laddr.ip for each in ours for c in each.net_connections() if c.status == "LISTEN"
            ]
            os.kill(workers[0].pid, signal.SIGKILL)
            assert len(output.read_text().splitlines()) < len(expected)
        assert (process.returncode, len(workers)) == (0, 2)
        assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    finally:
        cluster.shutdown()
    assert list(map(json.loads, output.read_text().splitlines())) == list(map(json.loads, expected))
