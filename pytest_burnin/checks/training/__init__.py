"""Deterministic training, on each GPU and across the cluster."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .cluster_training import ClusterTraining, run_cluster_training
    from .determinism import TrainingResults, run_training, where_they_part

__all__ = [
    "ClusterTraining",
    "TrainingResults",
    "run_cluster_training",
    "run_training",
    "where_they_part",
]
__getattr__ = _import_on_first_use(__name__)
