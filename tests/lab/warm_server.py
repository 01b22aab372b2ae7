"""The other half of `warm_start`: the processes that fork, and the plugin that keeps them."""

import atexit
import ctypes
import fcntl
import gc
import importlib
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

from warm_start import ADDRESS, KINDS, what_must_match

_IMPORTS = {
    "torch": ["torch._dynamo"],  # which optimizers and DDP import
    "package": [
        "pytest",
        "allure_pytest.plugin",
        "anyio.pytest_plugin",
        "xdist.plugin",
        "pytest_burnin.plugin.head.hooks",
        "pytest_burnin.plugin.worker.fixtures",
        "pytest_burnin.cli.main",
        "pytest_burnin.simulation.agent",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
    ],
}


class WarmStart:
    def __init__(self):
        self._folder, self._servers = None, []

    def pytest_runtest_setup(self, item):
        os.environ.pop(ADDRESS, None)
        is_cold = item.get_closest_marker("real_gpu") or item.get_closest_marker("cold")
        if not is_cold and item.get_closest_marker("slow") and not os.getenv("LAB_COLD"):
            if not self._folder:
                self._folder = tempfile.mkdtemp(prefix="burnin-warm-", dir="/tmp")  # a short path
                self._servers = [self._start(kind) for kind in set(KINDS.values())]
            os.environ[ADDRESS] = self._folder

    def _start(self, kind):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{self._folder}/{kind}")
            listener.listen(64)
            env = {**os.environ, "PYTHONPATH": os.path.dirname(__file__)}
            env.pop("PYTHONDONTWRITEBYTECODE", None)
            return subprocess.Popen(
                [sys.executable, "-u", __file__, kind, str(listener.fileno())],
                stdin=subprocess.PIPE,
                env=env,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def pytest_unconfigure(self):
        for server in self._servers:
            server.communicate()
        if self._folder:
            shutil.rmtree(self._folder)


def _serve(kind, listener):
    _die_when_closed(0)
    gc.disable()
    for name in _IMPORTS[kind]:
        importlib.import_module(name)
    if rewrite := sys.modules.get("_pytest.assertion.rewrite"):
        rewrite.AssertionRewritingHook._warn_already_imported = lambda *_: None
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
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
    """Forks, and tells the process that handed over the fork's id and then how it ended."""
    message, (*streams, lifeline), *_ = socket.recv_fds(line, 2**20, 4)
    surroundings = json.loads(message)
    if surroundings["match"] != what_must_match():
        return
    _enter_the_namespaces_of(surroundings["pid"])
    os.setsid()
    _die_when_closed(lifeline)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (fork := os.fork()):
        line.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os._exit(_run(surroundings))
    for stream in streams:
        os.close(stream)
    line.send(b"%d" % fork)
    line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    signal.pause()  # until the lifeline closes, which also ends what the fork left behind


def _enter_the_namespaces_of(pid):
    """As on one of the lab's hosts."""
    for kind in ("net", "uts", "mnt"):
        if os.readlink(theirs := f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert not ctypes.CDLL(None).setns(namespace.fileno(), 0), theirs


def _run(surroundings):
    os.environ.clear()
    os.environ.update(surroundings["environment"])
    os.chdir(surroundings["folder"])
    os.sched_setaffinity(0, surroundings["cpus"])
    sys.path[:], tempfile.tempdir = surroundings["path"], None
    sys.orig_argv = surroundings["argv"]
    module, sys.argv = sys.orig_argv[2], sys.orig_argv[2:]
    sys.modules["sitecustomize"].plant(module)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        return int(ending.code or 0)
    finally:
        atexit._run_exitfuncs()
    return 0


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
