"""Forks writers of a ledger and kills them, as its input says. Forking spares each the imports.

`start LEDGER NAME` answers with a process id, and `kill ID` with how that process ended.
"""

import itertools
import os
import signal
import sys
import traceback
from pathlib import Path

import on_paper

from pytest_burnin.ledger import opening
from pytest_burnin.ledger.book import Ledger

PROFILE = on_paper.profile_with({"health": {"level": "l10", "min": 1}})


def write_for_ever(path, name):
    """Each transaction delivers a server and fails it. Once it returns, that is acknowledged."""
    ledger = Ledger(path, create=True)
    ledger.file.ask("PRAGMA cache_size = 1")  # so that the file changes well before each commit
    acknowledged = os.open(path.with_name("acknowledged"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number in itertools.count():
        host = f"{name}-{number}"
        with ledger.writing() as campaign:
            if not campaign.gates:
                opening.open_campaign(ledger, PROFILE, "full", 0, simulated=True)
            opening.deliver(ledger, {host: {}}, "")
            on_paper.take_l10(ledger, [host], [host], makeup=lambda its: {"GPU 0 serial": its})
        os.write(acknowledged, f"{host}\n".encode())


def main():
    for line in sys.stdin:
        command, *words = line.rstrip("\n").split("\t")
        if command == "kill":
            os.kill(int(words[0]), signal.SIGKILL)
            print(os.waitstatus_to_exitcode(os.waitpid(int(words[0]), 0)[1]), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            try:
                write_for_ever(Path(words[0]), words[1])
            except BaseException:
                traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    main()
