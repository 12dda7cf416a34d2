"""A real Ray cluster of two nodes that binds and talks to loopback only. Run as a script, it lasts until stdin closes.

Ray's API server is not started: even without the dashboard and with usage statistics off, it asks cloud metadata
addresses where it runs and reports that statistics are off.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

ENVIRONMENT = {
    # Despite its name: on any system, this makes loopback the node's address, and Ray does not look for another.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "a-dummy-token-for-tests",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def running():
    """A driver needs ENVIRONMENT too, before it imports Ray."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # a socket's path has to be short
        own = {"RAY_TMPDIR": folder, "PACKLAKE_CACHE": f"{folder}/cache", "PYTHONPATH": str(Path(__file__).parents[1])}
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_"))}
        with subprocess.Popen(
            [sys.executable, __file__],
            env=environment | ENVIRONMENT | own,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                address = process.stdout.readline().strip()
                assert address.startswith("127.0.0.1:"), "the cluster did not start"
                yield Running(address, process)
            finally:
                process.stdin.close()
                try:
                    process.wait(30)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


class Running(NamedTuple):
    address: str
    process: subprocess.Popen

    def tell(self, order):
        print(order, file=self.process.stdin, flush=True)
        self.process.stdout.readline()


def main():
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    psutil = import_module("psutil")  # Ray brings its own, which is on the path by now

    class Quiet(Node):
        def start_api_server(self, **_):
            pass

    def start(**options):
        parameters = RayParams(
            node_ip_address="127.0.0.1",
            num_cpus=1,
            num_gpus=1,  # Ray only counts them
            resources={"TPU": 0},  # it would ask a metadata address about any that it found
            object_store_memory=100 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            node_manager_port=0,
            **options,
        )
        return Quiet(parameters, head="gcs_address" not in options)

    def kill(node):
        """With the raylet's agents and workers, which can outlive it."""
        below = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        node.kill_all_processes(check_alive=False, wait=True)
        for process in below:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "enable_worker_prestart": False}
    head = start(_system_config=quick)
    second = start(gcs_address=head.gcs_address)
    print(head.gcs_address, flush=True)
    for order in sys.stdin:
        if order.strip() == "lose a node":
            kill(second)
        elif order.strip() == "add a node":
            second = start(gcs_address=head.gcs_address)
        print("done", flush=True)
    for node in (second, head):
        kill(node)


if __name__ == "__main__":
    main()
