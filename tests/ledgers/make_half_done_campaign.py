"""Makes `half-done-ed38dc0.tar.xz`: `python tests/ledgers/make_half_done_campaign.py`.

The first release's own code begins a small simulated campaign, and is killed in the middle of a
run. That leaves open tickets, a hold, and a journal with no end. Every later version must take the
campaign on to its hand-over, so the file is never made again.
"""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
RELEASE = "ed38dc0"

PROFILE = {
    "extends": "hgx-h100",
    "device": {"types": ["bf16"]},
    "campaign": {"hold_at": {"pallet": 2}},
}
INVENTORY = {
    "profile": "site.yaml",
    "simulation": {
        "seed": 1,
        "faults": [
            {"fault": "narrow_pcie", "hosts": "a[1-2]"},
            {"fault": "narrow_pcie", "hosts": "b1", "gpu": 3},
        ],
    },
    "servers": [
        {"hosts": "a[1-2]", "rack": "r1", "pallet": "P-1"},
        {"hosts": "b[1-2]", "rack": "r1", "pallet": "P-2"},
    ],
}
TERMS = ["--burnin-inventory=hall.yaml", "--burnin-length=smoke", "--burnin-ledger=ledger.db"]


def count(folder: Path, kind: str) -> int:
    with contextlib.closing(sqlite3.connect(folder / "ledger.db", timeout=60)) as ledger:
        return ledger.execute("SELECT count(*) FROM events WHERE kind = ?", [kind]).fetchone()[0]


def leave_half_done(folder: Path, code: Path) -> None:
    (folder / "site.yaml").write_text(yaml.safe_dump(PROFILE))
    (folder / "hall.yaml").write_text(yaml.safe_dump(INVENTORY))
    command = [sys.executable, "-m", "pytest", "suites/l10", *TERMS, "-p", "no:cacheprovider"]
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(code)}}
    subprocess.run([*command, "--burnin-hosts=a[1-2]", "--burnin-seed=1"], **options)
    head = subprocess.Popen([*command, "--burnin-hosts=b[1-2]"], **options)
    while head.poll() is None:
        journals = sorted(folder.glob("burnin-results/l10-*/journal.jsonl"))
        if journals[1:] and b'"outcome": "fail"' in journals[-1].read_bytes():
            head.send_signal(signal.SIGKILL)
        time.sleep(0.01)
    if head.returncode != -signal.SIGKILL or count(folder, "ended") != 1:
        raise SystemExit("the second run was not killed in time")
    time.sleep(10)  # its workers stop once they find that the head has gone


def pack(folder: Path, code: Path, target: Path) -> None:
    """No row of a ledger can be changed, so the ledger is written afresh from its dump."""
    places = {folder: "/srv/campaign", code: "/src", sys.prefix: "/opt/burnin"}

    def neutral(text: str) -> str:
        for local, usual in places.items():
            text = text.replace(str(local), usual)
        return text

    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as old:
        dump, pragmas = list(old.iterdump()), ("application_id", "user_version")
        dump += [f"PRAGMA {p} = {old.execute(f'PRAGMA {p}').fetchone()[0]};" for p in pragmas]
        script = neutral("\n".join(dump))
        for (body,) in old.execute("SELECT body FROM reports"):
            plain = zlib.compress(neutral(zlib.decompress(body).decode()).encode(), 9)
            script = script.replace(body.hex().upper(), plain.hex())
    (folder / "ledger.db").unlink()
    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as new:
        new.executescript(script)

    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            name = path.relative_to(folder)
            if {"evidence", "allure-results"} & set(name.parts):  # nine tenths of its size
                continue
            content = path.read_bytes()
            content = content if path.suffix == ".db" else neutral(content.decode()).encode()
            entry = tarfile.TarInfo(str(name))
            entry.size, entry.mtime = len(content), int(path.stat().st_mtime)
            archive.addfile(entry, io.BytesIO(content))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        code, folder = Path(name).resolve() / "code", Path(name).resolve() / "campaign"
        folder.mkdir()
        source = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parents[1])
        with tarfile.open(fileobj=io.BytesIO(source)) as archive:
            archive.extractall(code)
        leave_half_done(folder, code)
        pack(folder, code, HERE / f"half-done-{RELEASE}.tar.xz")


if __name__ == "__main__":
    main()
