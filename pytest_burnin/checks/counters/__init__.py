"""Error counters and kernel events over a whole run."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .error_counters import ErrorCounters, read_counters
    from .group_counters import NVLINK_GATES, OTHER_GATES, check_counters

__all__ = ["NVLINK_GATES", "OTHER_GATES", "ErrorCounters", "check_counters", "read_counters"]
__getattr__ = _import_on_first_use(__name__)
