"""Traffic among GPUs, and a rack's NVLink domain."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .p2p import AllReduceResults, PairCopies, run_all_reduce, run_pair_copies

__all__ = ["AllReduceResults", "PairCopies", "run_all_reduce", "run_pair_copies"]
__getattr__ = _import_on_first_use(__name__)
