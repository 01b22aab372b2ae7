"""Firmware versions, against pins and against like parts."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .versions import RackFirmware, check_firmware, read_firmware

__all__ = ["RackFirmware", "check_firmware", "read_firmware"]
__getattr__ = _import_on_first_use(__name__)
