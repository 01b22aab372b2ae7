"""Each GPU's PCIe link, and verified copies over it."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .bandwidth import HostCopies
    from .declaration import HOST_COPIES

__all__ = ["HOST_COPIES", "HostCopies"]
__getattr__ = _import_on_first_use(__name__)
