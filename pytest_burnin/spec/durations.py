"""The keys under a profile's `lengths`: those that the loads declare, and three of every run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model, model_serializer

from pytest_burnin.loads import Setting, shipped_loads
from pytest_burnin.spec.units import Memory, Seconds

SETTINGS = {
    setting.key: setting
    for setting in (
        *(setting for load in shipped_loads() for setting in load.settings),
        Setting("sample_every", gpu="0.25s 0.5s 1s", cpu="0.25s 0.5s 1s", sets="pace"),
        Setting("hang_after", gpu="3m 3m 3m", cpu="5m 5m 5m", sets="pace"),
        Setting("check_timeout", gpu="10m 30m 2h", cpu="10m 30m 2h"),
    )
}

_FROZEN: dict[str, Any] = {"time": Seconds, "size": Memory, "steps": int, "level": int}
_WRITTEN = _FROZEN | {
    "steps": Annotated[int, Field(strict=True, ge=1, le=100_000)],
    "level": Annotated[int, Field(strict=True, ge=1, le=4)],
}


def _model(name: str, fields: dict[str, Any]) -> type[BaseModel]:
    return create_model(name, __config__=ConfigDict(extra="forbid", frozen=True), **fields)


def shipped_values(kind: str | None, place: int) -> dict[str, str]:
    """For that kind of device, at the length that has that `place` among the three."""
    return {k: (s.cpu if kind == "cpu" else s.gpu).split()[place] for k, s in SETTINGS.items()}


if TYPE_CHECKING:

    class LengthLayer(BaseModel):
        def __getattr__(self, key: str) -> float: ...

    _Declared = LengthLayer
else:
    LengthLayer = _model(
        "LengthLayer", {key: (_WRITTEN[s.kind] | None, None) for key, s in SETTINGS.items()}
    )
    # A profile that was frozen before a load was shipped lacks its keys, and never runs it.
    _Declared = _model(
        "Durations",
        {
            key: (_FROZEN[SETTINGS[key].kind], Field(value, validate_default=True))
            for key, value in shipped_values("gpu", -1).items()
        },
    )


class Durations(_Declared):
    """One length's settings. Times are in seconds."""

    @model_serializer(mode="wrap")
    def _only_what_was_stated(self, serialize: Any) -> dict[str, Any]:
        return {key: v for key, v in serialize(self).items() if key in self.model_fields_set}

    def stretched(self, factor: float) -> Durations:
        """The same loads for longer. The deadline of a check grows with them."""
        longer = {}
        for setting in map(SETTINGS.__getitem__, self.model_fields_set):
            if setting.sets == "length":
                more = factor * getattr(self, setting.key)
                longer[setting.key] = round(more) if setting.kind == "steps" else more
        return self.model_copy(update=longer)
