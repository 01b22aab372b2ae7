"""What SpikeGuard adds to a training step, and how often it cries wolf on ordinary training."""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import Meter, compare, conclude, default_device
from torch import nn

from pytest_burnin.training import RecoveryError, SpikeGuard

TARGET = 1 / 1.03
EVERY = 50
WORDS, LENGTH = 64, 32


class Decoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


class Classifier(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(super().forward(inputs), inputs[:, :4].argmax(1))


class Regressor(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        labels = inputs[:, :1].sin() + inputs[:, 1:2].abs()
        return nn.functional.mse_loss(super().forward(inputs), labels)


class Batches:
    """Endless: sentences whose words go up in short strides, or points from a normal cloud."""

    def __init__(self, text: bool, size: int, seed: int, device: torch.device) -> None:
        self.text, self.size, self.seed, self.device = text, size, seed, device

    def __getitem__(self, number: int) -> torch.Tensor:
        chance = torch.Generator().manual_seed(self.seed * 1_000_000 + number)
        if not self.text:
            return torch.randn(self.size, 16, generator=chance).to(self.device)
        strides = torch.randint(1, 4, (self.size, LENGTH + 1), generator=chance)
        return (strides.cumsum(1) % WORDS).to(self.device)


def training(
    model: nn.Module, data: Batches, steps: int, rate: float, guard: dict[str, Any] | None
) -> Iterator[None]:
    """Takes one step for each `next`, with a warm-up and a cosine decay."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 200, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    watcher = None
    batches: Iterator[torch.Tensor] = (data[number] for number in range(steps))
    if guard is not None:
        watcher = SpikeGuard(model, optimizer, data, scheduler=scheduler, max_recoveries=0, **guard)
        batches = watcher.batches(steps=steps)
    for batch in batches:
        loss = model(batch)
        loss.backward()
        if watcher is None or watcher.check(loss):
            optimizer.step()
            scheduler.step()
        optimizer.zero_grad()
        yield


def batch_size_for(seconds: float, model: nn.Module, device: torch.device) -> int:
    """About the smallest batch whose step takes that long: the worst case for the guard."""
    size = 1
    while True:
        steps, took = training(model, Batches(True, size, 0, device), 9, 0, None), []
        for _ in range(5):
            meter = Meter(device)
            with meter:
                next(steps)
            took.append(meter.seconds)
        if min(took) >= seconds:
            return size
        size = max(size + 1, int(size * seconds / min(took)))


def overhead(
    name: str, folder: str | None, size: int, device: torch.device, args: argparse.Namespace
) -> dict[str, Any]:
    data, steps = Batches(True, size, 0, device), EVERY * (args.pairs + 2)
    models = [Decoder(args.width, args.layers).to(device) for _ in range(2)]
    guarded = training(models[0], data, steps, 1e-4, {"folder": folder, "checkpoint_every": EVERY})
    plain = training(models[1], data, steps, 1e-4, None)

    def run_pair(ours: Meter, bare: Meter) -> None:
        # The loops take turns every few steps, so that both meet the same machine. The guarded
        # one has a long first turn, so that the background write slows it and not its rival.
        for length in (20, 5, 5, 5, 5, 5, 5):
            for meter, loop in ((ours, guarded), (bare, plain)):
                with meter:
                    for _ in range(length):
                        next(loop)
                meter.work += length

    row = {"name": name, **compare(run_pair, args.pairs, device)}
    print(
        f"{name}: {1e3 / row['ours']:.1f} ms a step, {1e3 / row['bare']:.1f} bare: "
        f"{1 / row['ratio'] - 1:+.1%} (pairs from {1 / row['highest'] - 1:+.1%} "
        f"to {1 / row['lowest'] - 1:+.1%})"
    )
    return row


def false_spikes(device: torch.device, seeds: int, steps: int) -> int:
    """The runs that were stopped by a spike, though nothing was wrong with them."""
    tasks = {
        "decoder, batch 2": (lambda: Decoder(32, 1), True, 2),
        "classifier, batch 4": (Classifier, False, 4),
        "classifier, batch 32": (Classifier, False, 32),
        "regression, batch 4": (Regressor, False, 4),
    }
    total = 0
    for name, (build, text, size) in tasks.items():
        stopped, started = 0, time.monotonic()
        for seed in range(seeds):
            torch.manual_seed(seed)
            data = Batches(text, size, seed, device)
            try:
                for _ in training(build().to(device), data, steps, 3e-3, {}):
                    pass
            except RecoveryError as error:
                stopped += 1
                print(f"  seed {seed}: {str(error).partition('. ')[0]}")
        took = time.monotonic() - started
        print(f"{name}: {stopped} false spikes in {seeds} runs of {steps} steps ({took:.0f} s)")
        total += stopped
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--only", choices=["overhead", "false-spikes"])
    parser.add_argument("--pairs", type=int, default=5, help=f"of {EVERY} steps each")
    parser.add_argument("--width", type=int, help="default: 128 on a CPU, 1024 on a GPU")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device(args.device)
    args.width = args.width or (1024 if device.type == "cuda" else 128)
    torch.set_num_threads(1)
    rows = []
    if args.only != "false-spikes":
        model = Decoder(args.width, args.layers).to(device)
        size = batch_size_for(0.1, model, device)
        print(f"{sum(p.numel() for p in model.parameters()):,} parameters, batch {size}")
        rows.append(overhead("in memory", None, size, device, args))
        with tempfile.TemporaryDirectory() as folder:
            rows.append(overhead("on disk", folder, size, device, args))
    if args.only != "overhead":
        stopped = false_spikes(device, args.seeds, args.steps)
        rows.append({"name": "false spikes", "count": stopped, "ratio": float(not stopped)})
    return conclude(rows, TARGET, device, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
