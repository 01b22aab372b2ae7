"""A load's telemetry as a picture, with the failing devices picked out."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

_PANELS = {
    "temperature_c": "Core, °C",
    "memory_temperature_c": "Memory, °C",
    "power_w": "Power, W",
    "clock_mhz": "Clock, MHz",
    "speed": "Speed",
}
# Told apart by width too, for a print in grey.
_PICKED_COLOURS = ("#d62728", "#1f77b4", "#9467bd", "#ff7f0e")
_OTHERS = {"color": "#999999", "linewidth": 0.8, "zorder": 2}

Row = dict[str, str]


def read_telemetry(path: Path) -> dict[str, list[Row]]:
    """By device."""
    by_device = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            by_device[row["device"]].append(row)
    return by_device


def draw(by_device: dict[str, list[Row]], picked: Collection[str], title: str) -> bytes:
    """A PNG."""
    from matplotlib.figure import Figure  # a second to import, which a pass need not pay

    rows = [row for device_rows in by_device.values() for row in device_rows]
    columns = [column for column in _PANELS if any(row[column] for row in rows)] or ["speed"]
    span = max(float(row["seconds"]) for row in rows)
    scale, unit = (
        (3600, "Hours") if span > 7200 else (60, "Minutes") if span > 300 else (1, "Seconds")
    )

    figure = Figure(figsize=(9, 1.2 + 1.5 * len(columns)), layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    styles = _styles(by_device, picked)
    for panel, column in zip(panels, columns, strict=True):
        for device, device_rows in by_device.items():
            known = [row for row in device_rows if row[column]]
            times = [float(row["seconds"]) / scale for row in known]
            marker = "." if len(known) < 20 else ""
            panel.plot(
                times, [float(row[column]) for row in known], marker=marker, **styles[device]
            )
        units = dict.fromkeys(row["speed_unit"] for row in rows if row["speed_unit"])
        label = ",\n".join([_PANELS[column], *(units if column == "speed" else ())])
        panel.set_ylabel(label, parse_math=False)
        panel.grid(alpha=0.25)
        if column in ("power_w", "clock_mhz", "speed"):
            panel.set_ylim(0, 1.08 * panel.get_ylim()[1])
    _mark_phases(panels, max(by_device.values(), key=len), scale)
    panels[-1].set_xlabel(unit)
    lines = {line.get_label(): line for line in panels[0].lines if line.get_label()[0] != "_"}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=8, frameon=False)
    figure.suptitle(title, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def _styles(devices: Collection[str], picked: Collection[str]) -> dict[str, dict[str, Any]]:
    styles = {
        device: {**_OTHERS, "label": "the others" if picked else "each device"}
        for device in devices
    }
    for place, device in enumerate(picked):
        colour = _PICKED_COLOURS[place % len(_PICKED_COLOURS)]
        styles[device] = {"color": colour, "linewidth": 2, "zorder": 3, "label": device}
    return styles


def _mark_phases(panels: Any, rows: list[Row], scale: float) -> None:
    starts = {row["phase"]: float(row["seconds"]) / scale for row in reversed(rows) if row["phase"]}
    for phase, start in starts.items():
        for panel in panels:
            panel.axvline(start, color="#bbbbbb", linewidth=0.6, linestyle="--", zorder=1)
        above = panels[0].get_xaxis_transform()
        panels[0].text(
            start, 1.03, phase[:20], transform=above, size=8, rotation=30, parse_math=False
        )
