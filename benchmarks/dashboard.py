"""How much longer the dashboard's first screen takes for 10,000 servers than for 1,000.

Each campaign has been through L10 and L11, and 2% of it has failed. Each has a real `burnin serve`,
and a process that goes on recording results. Requests alternate between the two, and each waits
for a new event, so that every page is made from a campaign that has changed. Beyond 1,200
servers the first screen draws only the worst racks, so the whole floor map is timed too.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import httpx
from status import BURNIN, FAILING, Scribe

from pytest_burnin.ledger.book import Ledger

TARGET_RATIO = 12.0

SIZES = (1_000, 10_000)
PAGES = {"first screen": "", "floor map": "floor/rack.html"}
BETWEEN_WRITES = 0.2


def keep_writing(path: Path, servers: int, is_ready: Event) -> None:
    scribe = Scribe(path, servers)
    for level in ("l10", "l11"):
        scribe.take(level, FAILING[level])
    is_ready.set()
    for server in itertools.cycle(scribe.ledger.campaign.in_stage("l12")):
        scribe.record("l10", [scribe.report("l10", server.host, [], 0)], "again")
        time.sleep(BETWEEN_WRITES)


@contextlib.contextmanager
def at_work(path: Path, servers: int) -> Iterator[tuple[Ledger, str]]:
    """The ledger, and its dashboard's address."""
    is_ready = multiprocessing.Event()
    writer = multiprocessing.Process(target=keep_writing, args=(path, servers, is_ready))
    with contextlib.ExitStack() as stack:
        writer.start()
        stack.callback(writer.join)
        stack.callback(writer.kill)
        while not is_ready.wait(1):
            if not writer.is_alive():
                raise SystemExit("the campaign could not be written")
        command = [*BURNIN, "serve", "--ledger", str(path), "--port", "0"]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        [address] = re.findall(r"http://\S+", server.stdout.readline())
        yield stack.enter_context(contextlib.closing(Ledger(path))), address


def timed(client: httpx.Client, ledger: Ledger, address: str) -> tuple[float, int]:
    """Seconds on the wall clock, and bytes sent."""
    seen, give_up = ledger.refresh().event, time.monotonic() + 60
    while ledger.refresh().event == seen:
        if time.monotonic() > give_up:
            raise SystemExit("results are no longer being written")
        time.sleep(0.02)
    start = time.perf_counter()
    response = client.get(address).raise_for_status()
    seconds = time.perf_counter() - start
    return seconds, response.num_bytes_downloaded


def compare(
    client: httpx.Client, campaigns: list[tuple[Ledger, str]], name: str, requests: int
) -> float:
    began, medians = [ledger.refresh().event for ledger, _ in campaigns], []
    rounds = [
        [timed(client, ledger, address + PAGES[name]) for ledger, address in campaigns]
        for _ in range(requests)
    ]
    for at, (ledger, _) in enumerate(campaigns):
        seconds = [each[at][0] for each in rounds]
        medians.append(statistics.median(seconds))
        print(
            f"{name}, {SIZES[at]:>6,} servers: median {medians[-1] * 1000:.0f} ms, "
            f"slowest {max(seconds) * 1000:.0f} ms, {rounds[-1][at][1] / 1000:.0f} kB sent, "
            f"{ledger.campaign.event - began[at]:,} events written meanwhile"
        )
    print(f"{name}: ratio {medians[1] / medians[0]:.1f}")
    return medians[1] / medians[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=31)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        campaigns = [stack.enter_context(at_work(folder / f"{n}.db", n)) for n in SIZES]
        client = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        ratios = {name: compare(client, campaigns, name, args.requests) for name in PAGES}
    ratio = ratios["first screen"]
    met = ratio <= TARGET_RATIO
    print(f"target {TARGET_RATIO:g} times for the first screen: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
