"""Saves the tests from importing torch, pytest and the package in each of thousands of processes.

One process imports them, and forks. The process that was started hands its pipes and surroundings
to a fork, passes signals on to it, and ends as it ends. On real GPUs and in tests that are marked
`cold`, every process starts as it does for a user.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys

ADDRESS = "LAB_WARM_START"
# What each of two servers has imported, so that only a workload finds torch.
KINDS = {
    "pytest_burnin.workloads": "torch",
    "pytest": "package",
    "pytest_burnin.cli": "package",
    "pytest_burnin.plugin.worker": "package",
    "pytest_burnin.simulation": "package",
}
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_READ_AT_THE_START = ("PYTHONHOME", "PYTHONIOENCODING", "PYTHONUTF8", "LC_ALL", "TZ")
_LIMITS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_NOFILE)


def what_must_match():
    limits = [resource.getrlimit(kind)[1] for kind in _LIMITS]
    return [os.getuid(), sys.prefix, *limits, *map(os.getenv, _READ_AT_THE_START)]


def hand_over(module):
    """Returns only if `module` must run in this process."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        if line.connect_ex(f"{os.environ[ADDRESS]}/{KINDS[module]}"):
            return
        surroundings = {
            "match": what_must_match(),
            "pid": os.getpid(),
            "argv": sys.orig_argv,
            "environment": {**os.environ, "LAB_PID": str(os.getpid())},
            "folder": os.getcwd(),
            "path": [os.getcwd(), *sys.path],
            "cpus": list(os.sched_getaffinity(0)),
        }
        lifeline, _ = os.pipe()  # the other end stays open for as long as this process lives
        socket.send_fds(line, [json.dumps(surroundings).encode()], [0, 1, 2, lifeline])
        if not (fork := line.recv(16)):
            return
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: os.kill(int(fork), number))
        os.closerange(0, 3)
        code = int(line.recv(16) or -signal.SIGKILL)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
