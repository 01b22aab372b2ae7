"""Traffic among GPUs, and a rack's NVLink domain."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .nvlink_domain import outside_the_domain, spans_the_rack
    from .p2p import AllReduceResults, PairCopies, run_all_reduce, run_pair_copies

__all__ = [
    "AllReduceResults",
    "PairCopies",
    "outside_the_domain",
    "run_all_reduce",
    "run_pair_copies",
    "spans_the_rack",
]
__getattr__ = _import_on_first_use(__name__)
