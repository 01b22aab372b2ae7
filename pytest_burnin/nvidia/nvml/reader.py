"""Calls NVML for one GPU, and keeps the reason for each value that it could not get."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pynvml

from pytest_burnin.diagnosis import permissions

_GPU_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: ("gpu.lost", "has fallen off the bus"),
    pynvml.NVML_ERROR_RESET_REQUIRED: ("gpu.reset_required", "needs a reset"),
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: ("gpu.no_power", "lacks auxiliary power"),
    pynvml.NVML_ERROR_CORRUPTED_INFOROM: ("gpu.inforom", "has a corrupted InfoROM"),
}
_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: permissions.NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION: permissions.NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: permissions.TOO_OLD,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH: permissions.TOO_OLD,
}
_MEMBER_BY_VALUE_TYPE = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

Field = int | tuple[int, int]  # an id, or an id and a link


def text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Reader:
    """Also remembers if any call says that the GPU itself is broken."""

    def __init__(self, open_handle: Callable[[], Any]) -> None:
        self.fault: dict[str, str] | None = None
        self.last_problem = "the driver cannot open it"  # why the latest None was one
        self.unread: dict[str, str] = {}
        self.handle = self.call(open_handle, essential=True)

    @classmethod
    def of(cls, identity: Mapping[str, Any]) -> Reader:
        """By address, because asking by UUID says "lost" of every GPU once any one is."""
        pynvml.nvmlInit()
        if address := identity["pci"]:
            return cls(lambda: pynvml.nvmlDeviceGetHandleByPciBusId(address))
        return cls(lambda: pynvml.nvmlDeviceGetHandleByUUID(identity["uuid"]))

    def get(self, name: str, *args: Any, then: Callable[[Any], Any] = lambda value: value) -> Any:
        """`nvmlDeviceGet<name>`, or None."""
        if not (function := self._binding(f"nvmlDeviceGet{name}")) or self.handle is None:
            return None
        return self.call(lambda: then(function(self.handle, *args)), essential=name == "UUID")

    def fill(self, name: str, structure: str) -> Any:
        """For the calls that fill a structure, which they return."""
        if not (make := self._binding(structure)):
            return None
        filled = make()
        return self.get(name, ctypes.byref(filled), then=lambda _: filled)

    def fields(self, wanted: Sequence[Field]) -> list[Any]:
        answers = self.get("FieldValues", list(wanted)) if wanted else None
        return [self._field(answer) for answer in answers] if answers else [None] * len(wanted)

    def field(self, wanted: Field) -> Any:
        return self.fields([wanted])[0]

    def noted(self, key: str, value: Any) -> dict[str, Any]:
        """`{key: value}`, where `value` has just been read."""
        if value is None:
            self.unread[key] = self.last_problem
        return {key: value}

    def call(self, function: Callable[[], Any], essential: bool = False) -> Any:
        try:
            return function()
        except pynvml.NVMLError as error:
            self._note(error.value)
            if essential and not self.fault:
                self.fault = {
                    "severity": "error",
                    "signature": "gpu.unreadable",
                    "message": f"the driver cannot open it: {error}",
                }
            return None

    def _binding(self, name: str) -> Any:
        if not hasattr(pynvml, name):
            self.last_problem = permissions.TOO_OLD
        return getattr(pynvml, name, None)

    def _field(self, answer: Any) -> Any:
        if answer.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # an id that it does not know
            self.last_problem = permissions.TOO_OLD
        elif answer.nvmlReturn != pynvml.NVML_SUCCESS:  # a field that fails does not raise
            self._note(answer.nvmlReturn)
        elif answer.valueType < len(_MEMBER_BY_VALUE_TYPE):
            return getattr(answer.value, _MEMBER_BY_VALUE_TYPE[answer.valueType], None)
        return None

    def _note(self, code: int) -> None:
        self.last_problem = _REASONS.get(code) or f"the driver answered {pynvml.NVMLError(code)}"
        if code in _GPU_FAULTS:
            signature, problem = _GPU_FAULTS[code]
            message = f"the driver says that it {problem}"
            self.fault = {"severity": "fail", "signature": signature, "message": message}
