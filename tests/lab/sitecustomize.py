"""Plants faults underneath the product, in the processes that it starts.

The tests put this folder on PYTHONPATH; the product knows nothing of it.
"""

import os
import sys


def plant(module):
    if module.startswith(("pytest_burnin.agent", "pytest_burnin.probes")) and os.getenv("LAB_ROOT"):
        from pathlib import Path

        from pytest_burnin.probes import host

        host.ROOT = Path(os.environ["LAB_ROOT"])

    if module in ("pytest", "pytest_burnin.plugin.worker") and os.getenv("LAB_PROBE_SECONDS"):
        from pytest_burnin.targets import server

        server.PROBE_SECONDS = float(os.environ["LAB_PROBE_SECONDS"])  # a minute is too long

    if module == "pytest_burnin.workloads" and os.getenv("LAB_FAULTS"):
        import planted

        planted.plant_what_is_ordered()


if sys.orig_argv[1:2] == ["-m"]:
    if os.getenv("LAB_WARM_START"):
        import warm_start

        if sys.orig_argv[2] in warm_start.KINDS:
            warm_start.hand_over(sys.orig_argv[2])
    plant(sys.orig_argv[2])
