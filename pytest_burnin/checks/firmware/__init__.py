"""Firmware versions, against pins and against like parts."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .rack_comparison import check_firmware
    from .versions import RackFirmware, read_firmware

__all__ = ["RackFirmware", "check_firmware", "read_firmware"]
__getattr__ = _import_on_first_use(__name__)
