"""Error counters and kernel events over a whole run."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .error_counters import Closing
    from .group_counters import NVLINKS, THE_REST, GroupCounters

__all__ = ["NVLINKS", "THE_REST", "Closing", "GroupCounters"]
__getattr__ = _import_on_first_use(__name__)
