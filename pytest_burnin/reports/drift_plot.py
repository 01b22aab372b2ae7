"""A training run that went its own way: the loss, beside the drift of its weights."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Mapping

from pytest_burnin.reports.plot import PICKED_COLOURS, Row


def _column(rows: list[Row], name: str) -> list[float]:
    return [float(row[name] or math.nan) for row in rows]


def draw(by_device: dict[str, list[Row]], picked: Mapping[str, str], title: str) -> bytes:
    """A PNG. `picked` has the failing devices, each with its name in full."""
    from matplotlib.figure import Figure  # a second to import, which a pass need not pay

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    loss, drift = figure.subplots(1, 2, sharex=True)
    references = set()
    for (device, rows), colour in zip(by_device.items(), itertools.cycle(PICKED_COLOURS)):
        steps, reference = _column(rows, "step"), rows[0]["reference"]
        if reference not in references:
            references.add(reference)
            wide = {"color": "#bbbbbb", "linewidth": 3, "zorder": 1}
            loss.plot(steps, _column(rows, "reference_loss"), label=reference, **wide)
        first = next(int(row["step"]) for row in rows if row["differs"] == "1")
        label = f"{picked.get(device, device)}, which differs from step {first:,}"
        loss.plot(steps, _column(rows, "loss"), color=colour, linewidth=0.9, label=label)
        moved = [row for row in rows if float(row["drift"] or 0) > 0]
        percents = [100 * share for share in _column(moved, "drift")]
        drift.plot(_column(moved, "step"), percents, color=colour, marker=".")
        for panel in (loss, drift):
            panel.axvline(first, color=colour, linewidth=1, linestyle=":")
        if moved:
            drift.set_yscale("log")
    loss.set_ylabel("Loss")
    drift.set_ylabel(f"Drift from {' or '.join(sorted(references))}, % of the weights' norm")
    for panel in (loss, drift):
        panel.set_xlabel("Step")
        panel.grid(alpha=0.25)
    figure.legend(loc="outside lower center", frameon=False)
    figure.suptitle(title, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
