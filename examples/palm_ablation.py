"""PaLM's cure for a loss spike, and each half of it alone: python examples/palm_ablation.py

The labels of batches 170 to 249 drift away from the truth, slowly enough that the model follows
and no detector trips. Batch 250 is an ordinary one, and the damaged model spikes on it.
"""

import contextlib

import torch
from torch import nn

from pytest_burnin.training import RecoveryError, SpikeGuard

MISLABELLED = range(170, 250)
SPIKE = MISLABELLED.stop
LATER = 10  # steps after a cure at which it is judged; given long enough, anything heals


def examples(seed, count):
    chance = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, generator=chance)
    truth = inputs[:, :1].sin() + inputs[:, 1:2] / 2
    return inputs, truth + 0.3 * torch.randn(count, 1, generator=chance)


def make_batch(number):
    inputs, labels = examples(number, 64)
    if number in MISLABELLED:
        labels += 0.025 * (number - MISLABELLED.start)
    return inputs, labels


DATA = [make_batch(number) for number in range(600)]
HELD_OUT = examples(len(DATA), 2000)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.05), nn.Linear(64, 1))
    return model, torch.optim.Adam(model.parameters(), lr=2e-3)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def held_out_loss(model):
    with torch.no_grad():
        return loss_of(model.eval(), HELD_OUT).item()


def plain(batches):
    model, optimizer = build()
    for batch in batches:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def guarded(**settings):
    model, optimizer = build()
    guard = SpikeGuard(model, optimizer, DATA, **settings)
    with contextlib.suppress(RecoveryError):
        for batch in guard.batches(epochs=1):
            loss = loss_of(model, batch)
            loss.backward()
            if guard.check(loss):
                optimizer.step()
            optimizer.zero_grad()
            if guard.incidents and guard.step + 1 == guard.incidents[0].resumed_at + LATER:
                break
    return model, guard


def ablation():
    _, rewound = guarded(skip=())
    model, guard = guarded()
    skipped = {batch.number for batch in guard.skipped}
    others = [batch for number, batch in enumerate(DATA) if number not in skipped]
    pairs = zip(model.parameters(), plain(others[: guard.step]).parameters(), strict=True)
    audited = guard.audit(lambda batch: loss_of(model, batch))
    return {
        "rewinding alone": rewound.incidents[0],
        "skipping alone": held_out_loss(plain(DATA[:SPIKE] + DATA[SPIKE + 201 :][:LATER])),
        "both": held_out_loss(model),
        "healthy": held_out_loss(plain(DATA[: MISLABELLED.start])),
        "skipped": guard.incidents[0].skipped,
        "identical": all(torch.equal(ours, theirs) for ours, theirs in pairs),
        "still spike": [result.batch.number for result in audited if result.spikes],
    }


if __name__ == "__main__":
    found = ablation()
    again, skipped, still = found["rewinding alone"], found["skipped"], found["still spike"]
    print(f"Held-out loss before the damage: {found['healthy']:.3f}")
    print(f"Rewinding alone: at step {again.step} again, {again.seen}")
    print(f"Skipping alone:  held-out loss {found['skipping alone']:.3f} after {LATER} steps")
    print(f"Both:            held-out loss {found['both']:.3f} after {LATER} steps")
    print(f"Identical to a run without batches {skipped[0]} to {skipped[-1]}: {found['identical']}")
    print(f"{len(still)} of those {len(skipped)} still spike: {still[0]} to {still[-1]}")
