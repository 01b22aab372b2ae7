"""Pattern tests of GPU and host memory."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .pattern_test import HostMemoryResults, MemoryResults, run_host_patterns, run_patterns

__all__ = ["HostMemoryResults", "MemoryResults", "run_host_patterns", "run_patterns"]
__getattr__ = _import_on_first_use(__name__)
