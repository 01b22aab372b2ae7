"""A load's telemetry as a picture, with the failing devices picked out."""

from __future__ import annotations

import csv
import io
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

_PANELS = {
    "temperature_c": "Core, °C",
    "memory_temperature_c": "Memory, °C",
    "power_w": "Power, W",
    "clock_mhz": "Clock, MHz",
}
_TIME_SCALES = ((3600, "Hours"), (60, "Minutes"), (1, "Seconds"))
_MOST_SPEEDS = 3
_MOST_MARKS = 5
# Told apart by width too, for a print in grey.
PICKED_COLOURS = ("#d62728", "#1f77b4", "#9467bd", "#ff7f0e")
_OTHERS = {"color": "#999999", "linewidth": 0.8, "zorder": 2}

Row = dict[str, str]


def read_telemetry(path: Path) -> dict[str, list[Row]]:
    """By device."""
    by_device = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            by_device[row["device"]].append(row)
    return by_device


def draw(by_device: dict[str, list[Row]], picked: Mapping[str, str], title: str) -> bytes:
    """A PNG. `picked` has the failing devices, each with its name in full."""
    from matplotlib.figure import Figure  # a second to import, which a pass need not pay
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    rows = [row for device_rows in by_device.values() for row in device_rows]
    wanted = [
        (column, "", label) for column, label in _PANELS.items() if any(r[column] for r in rows)
    ]
    units = dict.fromkeys(row["speed_unit"] for row in rows if row["speed"])
    wanted += [("speed", unit, f"Speed, {unit}") for unit in list(units)[:_MOST_SPEEDS]]
    span = max(float(row["seconds"]) for row in rows)
    scale, times = next(pair for pair in _TIME_SCALES if span >= 3 * pair[0] or pair[0] == 1)

    figure = Figure(figsize=(9, 1.6 + 1.5 * len(wanted)), layout="constrained")
    panels = figure.subplots(max(1, len(wanted)), sharex=True, squeeze=False)[:, 0]
    styles = _styles(by_device, picked)
    for panel, (column, unit, label) in zip(panels, wanted, strict=False):
        for device, device_rows in by_device.items():
            known = [row for row in device_rows if row[column] and unit in ("", row["speed_unit"])]
            # Speeds of different work are not joined.
            for _, group in itertools.groupby(known, itemgetter("phase" if unit else "device")):
                points = [(float(row["seconds"]) / scale, float(row[column])) for row in group]
                marker = "." if len(points) < 20 else ""
                panel.plot(*zip(*points, strict=True), marker=marker, **styles[device])
        panel.set_ylabel(label, parse_math=False)
        panel.grid(alpha=0.25)
        if "temperature" not in column:
            panel.set_ylim(0, 1.08 * panel.get_ylim()[1])
    _mark_phases(panels, max(by_device.values(), key=len), scale)
    _mark_faults(panels, rows, scale)
    panels[-1].set_xlabel(f"{times} from about {min(row['time'] for row in rows)}")
    lines = {line.get_label(): line for line in panels[0].lines if line.get_label()[0] != "_"}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, parse_math=False)
    # Left to savefig, the layout would cost a second drawing.
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def _styles(devices: Collection[str], picked: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    rest = {**_OTHERS, "label": "the others" if picked else "each device"}
    styles = dict.fromkeys(devices, rest)
    for place, (device, name) in enumerate(picked.items()):
        colour = PICKED_COLOURS[place % len(PICKED_COLOURS)]
        styles[device] = {"color": colour, "linewidth": 2, "zorder": 3, "label": name}
    return styles


def _mark_faults(panels: Any, rows: list[Row], scale: float) -> None:
    in_order = sorted((row for row in rows if row["fault"]), key=lambda row: float(row["seconds"]))
    for place, row in enumerate(in_order[:_MOST_MARKS]):
        at = float(row["seconds"]) / scale
        for panel in panels:
            panel.axvline(at, color="black", linewidth=1, linestyle=":", zorder=4)
        label, within = f"{row['device']}: {row['fault']} ", panels[0].get_xaxis_transform()
        panels[0].text(
            at,
            0.85 - 0.14 * place,
            label,
            transform=within,
            size=8,
            ha="right",
            bbox={"color": "white", "alpha": 0.8, "pad": 1},
            parse_math=False,
        )


def _mark_phases(panels: Any, rows: list[Row], scale: float) -> None:
    starts = {row["phase"]: float(row["seconds"]) / scale for row in reversed(rows) if row["phase"]}
    for phase, start in starts.items():
        for panel in panels:
            panel.axvline(start, color="#bbbbbb", linewidth=0.6, linestyle="--", zorder=1)
        above = panels[0].get_xaxis_transform()
        panels[0].text(
            start, 1.03, phase[:20], transform=above, size=8, rotation=30, parse_math=False
        )
