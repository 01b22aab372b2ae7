"""The command, and the self-contained script, that run one test again."""

from __future__ import annotations

import shlex
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_burnin.results.records import PlannedTest
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.spec.inventory import Delivered, Inventory, LauncherSpec

PARCELS_PROFILE = "burnin-profile.yaml"

_SCRIPT = """\
#!/bin/sh
# Runs the check again with the profile, seed and length of the run that wrote this file.
# The results go to a new folder. Further arguments go to pytest; BURNIN_PYTHON picks the Python.
set -eu
work=$(mktemp -d "${{TMPDIR:-/tmp}}/burnin-repro.XXXXXX")
folder={folder}
python={python}
profile="$work/profile.yaml"
unset PYTEST_ADDOPTS

repro() {{
    if [ -d "$folder" ]; then cd "$folder"; fi
    if [ ! -x "$python" ]; then python=$(command -v "$python" || echo python3); fi
    exec "${{BURNIN_PYTHON:-$python}}" -m pytest {test} \\
        {options} \\
        --burnin-profile="$profile" --burnin-out="$work/results" \\
        -o addopts= -o "cache_dir=$work/cache" "$@"
}}

{steps}repro "$@"
"""
_WITH_INVENTORY = 'set -- --burnin-inventory="$work/inventory.yaml" "$@"\n'
_WITH_PEERS = """\
peers={peers}
if [ -d "$peers" ]; then set -- --burnin-peers="$peers" "$@"
else echo "The other servers' results are not here. Give their folder with --burnin-peers."; fi
"""
_ON_THE_SERVER = """\
if [ "$(uname -n)" = {hostname} ]; then  # this is the server itself
python={python}
folder="$work/files"{folder}
profile="$work/files/{profile}"
mkdir -p "$folder"
{inventory}{files}fi
"""


def _here_document(command: str, text: str) -> str:
    end = "END_OF_FILE"
    while end in text:
        end += "_"
    return f"{command} <<'{end}'\n{text}{end}\n"


@dataclass
class Repro:
    folder: Path  # where pytest was started
    options: list[str]
    run_folder: Path
    profile_yaml: str
    inventory: Inventory | None  # None: this machine, under its own name
    selection_for: Callable[[str], str]  # what must run to reproduce a test
    needs_peers: Callable[[str], bool]
    parcel: Callable[[], str] | None  # the user's files, for a server that is not this one
    peers_folder: Path
    level: str
    members: Mapping[str, list[str]]  # of racks, or of the cluster
    hostnames: dict[str, str] = field(default_factory=dict)  # as each server calls itself
    _inventories: dict[str, str] = field(default_factory=dict)

    def command(self, test_id: str, target: str) -> str:
        words = ["pytest", shlex.quote(self.selection_for(test_id)), self._quoted_options]
        words += [self._hosts_option(target)] * bool(self.inventory)
        if self.needs_peers(test_id):
            words += [shlex.quote(f"--burnin-peers={self.peers_folder}")]
        return " ".join(words)

    def _hosts_option(self, target: str) -> str:
        return shlex.quote(
            f"--burnin-hosts={fold(self.members[target]) if self.members else target}"
        )

    @cached_property
    def _quoted_options(self) -> str:
        words = [*self.options, f"--burnin-profile={self.run_folder / 'profile.yaml'}"]
        if self.inventory:
            words += [f"--burnin-inventory={self.run_folder / 'inventory.yaml'}"]
        return shlex.join(words)

    def script(self, test: PlannedTest, whole_level: bool, with_files: bool) -> str:
        """Only `with_files` can it run on a server that is not the head."""
        steps = [_here_document('cat > "$profile"', self.profile_yaml)]
        if self.inventory and self.members:
            steps += [self._whole_inventory, _WITH_INVENTORY]
            steps.append(f'set -- {self._hosts_option(test.target)} "$@"\n')
        elif self.inventory:
            if test.target not in self._inventories:
                self._inventories[test.target] = self._writing(self.inventory, test.target)
            steps += [self._inventories[test.target], _WITH_INVENTORY]
            if with_files:
                steps += self._on_the_server(self.inventory, test.target)
        if self.needs_peers(test.id) and not whole_level:
            steps.append(_WITH_PEERS.format(peers=shlex.quote(str(self.peers_folder))))
        return _SCRIPT.format(
            folder=shlex.quote(str(self.folder)),
            python=shlex.quote(sys.executable),
            test=shlex.quote(
                f"suites/{self.level}" if whole_level else self.selection_for(test.id)
            ),
            options=shlex.join(self.options),
            steps="".join(steps),
        )

    def _on_the_server(self, inventory: Inventory, host: str) -> Sequence[str]:
        """A launcher may lead back to the head, as into a container that shares its name."""
        hostname = self.hostnames.get(host)
        if not self.parcel or hostname in (None, socket.gethostname()):
            return []
        here = LauncherSpec(kind="local", privileged=inventory.launcher.privileged)
        python = inventory.launcher.python or "python3"
        return [
            _ON_THE_SERVER.format(
                hostname=shlex.quote(str(hostname)),
                python='"$HOME"/' * python.startswith("~/")
                + shlex.quote(python.removeprefix("~/")),
                folder=shlex.quote(str(self.folder.resolve())),
                profile=PARCELS_PROFILE,
                inventory=self._writing(Inventory([Delivered(host, {})], here), host),
                files=_here_document('{ base64 -d | tar -xzf - -C "$work/files"; }', self._packed),
            )
        ]

    @cached_property
    def _whole_inventory(self) -> str:
        assert self.inventory
        return _here_document('cat > "$work/inventory.yaml"', self.inventory.as_yaml())

    @cached_property
    def _packed(self) -> str:
        return self.parcel() if self.parcel else ""

    @staticmethod
    def _writing(inventory: Inventory, host: str) -> str:
        return _here_document('cat > "$work/inventory.yaml"', inventory.as_yaml([host]))
