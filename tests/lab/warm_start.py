"""Saves the tests from importing torch in each of their hundreds of workloads.

One process imports it, and forks. The process that the agent started hands its pipes and
surroundings to a fork, stands in for it, and ends as it ends. On the lab's hosts, on real GPUs and
in the tests of process handling, a workload starts as it does for a user.
"""

import fcntl
import gc
import importlib.util
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback

ADDRESS = "LAB_WARM_START"


# As a pytest plugin.


def pytest_configure(config):
    config.pluginmanager.register(_Plugin())


class _Plugin:
    def __init__(self):
        self._folder = self._server = None

    def pytest_runtest_setup(self, item):
        os.environ.pop(ADDRESS, None)
        is_cold = item.get_closest_marker("real_gpu") or item.path.name == "test_processes.py"
        if "machine" in item.fixturenames and not is_cold:
            self._server = self._server or self._start()
            os.environ[ADDRESS] = f"{self._folder}/socket"

    def _start(self):
        self._folder = tempfile.mkdtemp(prefix="burnin-warm-", dir="/tmp")  # short, for the socket
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{self._folder}/socket")
            listener.listen(64)
            return subprocess.Popen(
                [sys.executable, "-u", __file__, str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def pytest_unconfigure(self):
        if self._server:
            self._server.communicate()
            shutil.rmtree(self._folder)


def _what_must_match():
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "uts")]
    torch = importlib.util.find_spec("torch")
    return [os.getuid(), sys.prefix, torch and torch.origin, *namespaces]


# In the process that the agent started.


def hand_over():
    """Returns only if the workload must run in this process."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if ADDRESS not in os.environ or line.connect_ex(os.environ[ADDRESS]):
        line.close()
        return
    surroundings = {
        "match": _what_must_match(),
        "environment": {**os.environ, "LAB_PID": str(os.getpid())},
        "folder": os.getcwd(),
        "path": [os.getcwd(), *sys.path],
        "cpus": list(os.sched_getaffinity(0)),
    }
    lifeline, _ = os.pipe()  # the other end stays open for as long as this process lives
    socket.send_fds(line, [json.dumps(surroundings).encode()], [0, 1, 2, lifeline])
    if not (fork := line.recv(16)):
        line.close()
        return
    signal.signal(signal.SIGUSR1, lambda number, _: os.kill(int(fork), number))
    code = int(line.recv(16) or -signal.SIGKILL)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


# In the process that has imported torch.


def _serve(listener):
    _die_when_closed(0)
    gc.disable()
    importlib.import_module("torch._dynamo")  # which optimizers and DDP import
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        line, _ = listener.accept()
        if not os.fork():
            try:
                listener.close()
                _attend(line)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        line.close()


def _die_when_closed(pipe):
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _attend(line):
    """Forks the workload, and tells the stand-in its process id and then how it ended."""
    message, (*streams, lifeline), *_ = socket.recv_fds(line, 2**20, 4)
    surroundings = json.loads(message)
    if surroundings["match"] != _what_must_match():
        return
    os.setsid()
    _die_when_closed(lifeline)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if not (fork := os.fork()):
        line.close()
        _run_the_workload(surroundings)
        os._exit(0)
    line.send(b"%d" % fork)
    line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    signal.pause()  # until the lifeline closes, which also ends what the workload left behind


def _run_the_workload(surroundings):
    os.environ.clear()
    os.environ.update(surroundings["environment"])
    os.chdir(surroundings["folder"])
    os.sched_setaffinity(0, surroundings["cpus"])
    sys.path[:], tempfile.tempdir = surroundings["path"], None
    importlib.import_module("planted").plant_what_is_ordered()
    runpy.run_module("pytest_burnin.workloads", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
