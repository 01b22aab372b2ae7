"""Power steps, and a rack's draw, PSUs and cooling under load."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .power_steps import STEP_POWER, hungriest_type, wrong_in_the_steps

__all__ = ["STEP_POWER", "hungriest_type", "wrong_in_the_steps"]
__getattr__ = _import_on_first_use(__name__)
