"""How the ranks of a job on several servers meet, by the thousand and on an old torch."""

import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from machine import LAB
from servers import Servers
from torch.torch_version import TorchVersion

from pytest_burnin.workloads.job import meet

# In a network of its own, with the short queue for connections of kernels before 5.4.
CROWD = """
    ip link set lo up && echo 128 >/proc/sys/net/core/somaxconn || exit
    timeout 120 "$0" "$1" clients 29500 "$2" | timeout 120 "$0" "$1" store 29500 "$2"
"""


def test_1100_clients_join_the_store_from_a_soft_limit_of_1024(need):
    need("ip")
    alone = [need("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*alone, "true"]).returncode:
        pytest.skip("this account may not make a network namespace")
    command = [*alone, "sh", "-c", CROWD, sys.executable, LAB / "crowd.py", "1101"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == [str(sum(range(1101)))], done.stderr[-2000:]


@pytest.mark.parametrize(
    ("version", "has_libuv"),
    [("2.6.0+cu124", False), ("2.7.1", False), ("2.8.0", True), ("2.10.0+cu130", True)],
)
def test_the_store_starts_on_one_address_with_every_torch(monkeypatch, version, has_libuv):
    real = dist.TCPStore

    def as_that_version(*arguments, use_libuv=True, master_listen_fd=None, **rest):
        if use_libuv and master_listen_fd is not None and not has_libuv:
            raise ValueError("The libuv TCPStore backend does not support a listen fd")
        return real(*arguments, use_libuv=use_libuv, master_listen_fd=master_listen_fd, **rest)

    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(dist, "TCPStore", as_that_version)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    store = meet("127.0.0.1", port, "cpu", rank=0, ranks=1)
    assert (store.add("count", 2), store.libuvBackend) == (2, has_libuv)
    socket.create_server(("127.0.0.2", port)).close()  # so the store has not taken every address


def test_a_hard_limit_that_is_too_low_is_an_error_that_says_so(machine):
    pair = Servers(machine, ["n1", "n2"])
    for name in pair.names:
        pair.plant(name, {"fault": "few_open_files", "limit": 300})
    run = pair.run("suites/l12/test_all_reduce.py", "-k", "exact")
    assert run.servers == {"n1": "error", "n2": "error"}
    assert {verdict for verdict, _, _ in run.findings()} == {"error"}
    assert ("error", "setup.open_files", "n1 CPU 0") in run.findings()
    assert "needs 516 open files, and the hard limit is 300" in run.text
