"""Collectives across servers, the soak, and the search for a faulty server."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .all_reduce import CollectiveResults, run_collective
    from .bisect_nodes import JobResults, run_job
    from .soak import SoakResults, run_soak

__all__ = [
    "CollectiveResults",
    "JobResults",
    "SoakResults",
    "run_collective",
    "run_job",
    "run_soak",
]
__getattr__ = _import_on_first_use(__name__)
