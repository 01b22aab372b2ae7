"""NVIDIA's DCGM diagnostic."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .diag import Diagnostic, prepare_diagnostic

__all__ = ["Diagnostic", "prepare_diagnostic"]
__getattr__ = _import_on_first_use(__name__)
