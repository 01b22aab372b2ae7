"""Power steps, and a rack's draw, PSUs and cooling under load."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from pytest_burnin.diagnosis.measurements.tflops import hungriest_type

    from .bmc_polls import poll_bmcs
    from .declaration import HOLD_AND_STEP, STEP_POWER
    from .rack_load import hold_arguments, wrong_matmuls
    from .rack_power import RackPower, run_at_full_power

__all__ = [
    "HOLD_AND_STEP",
    "STEP_POWER",
    "RackPower",
    "hold_arguments",
    "hungriest_type",
    "poll_bmcs",
    "run_at_full_power",
    "wrong_matmuls",
]
__getattr__ = _import_on_first_use(__name__)
