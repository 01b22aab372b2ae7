"""Verified matmuls: wrong answers, speed and temperature."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .matmul import MatmulResults, run_matmuls
    from .speed_recheck import SpeedRecheck

__all__ = ["MatmulResults", "SpeedRecheck", "run_matmuls"]
__getattr__ = _import_on_first_use(__name__)
