"""Plants faults underneath the product, in the processes that it starts.

The tests put this folder on PYTHONPATH; the product knows nothing of it.
"""

import os
import sys
from pathlib import Path

module = sys.orig_argv[2] if sys.orig_argv[1:2] == ["-m"] else ""

if module.startswith(("pytest_burnin.agent", "pytest_burnin.probes")) and "LAB_ROOT" in os.environ:
    from pytest_burnin.probes import host

    host.ROOT = Path(os.environ["LAB_ROOT"])

if module in ("pytest", "pytest_burnin.plugin.worker") and "LAB_PROBE_SECONDS" in os.environ:
    from pytest_burnin.targets import server

    server.PROBE_SECONDS = float(os.environ["LAB_PROBE_SECONDS"])  # a minute is too long to wait

if module == "pytest_burnin.workloads":
    import warm_start

    warm_start.hand_over()
    if "LAB_FAULTS" in os.environ:
        import planted

        planted.plant_what_is_ordered()
