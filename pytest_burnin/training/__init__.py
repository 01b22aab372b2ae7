"""SpikeGuard: catch a loss spike before the step, find out its cause, and recover."""

from pytest_burnin.training.guard import SpikeGuard
from pytest_burnin.training.records import (
    AuditedBatch,
    CheckpointError,
    HardwareError,
    Incident,
    LoopError,
    RecoveryError,
    SkippedBatch,
    SpikeGuardError,
)

__all__ = [
    "AuditedBatch",
    "CheckpointError",
    "HardwareError",
    "Incident",
    "LoopError",
    "RecoveryError",
    "SkippedBatch",
    "SpikeGuard",
    "SpikeGuardError",
]
