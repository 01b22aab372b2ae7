"""Parts and settings, against what was ordered."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from pytest_burnin.gates.fleet import check_host_parts

    from .config_audit import Census, take_census

__all__ = ["Census", "check_host_parts", "take_census"]
__getattr__ = _import_on_first_use(__name__)
