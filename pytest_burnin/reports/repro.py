"""The command, and the self-contained script, that run one test again."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """\
#!/bin/sh
# Runs the check again with the profile, seed and length of the run that wrote this file.
# The results go to a new folder. Further arguments go to pytest; BURNIN_PYTHON picks the Python.
set -eu
work=$(mktemp -d "${{TMPDIR:-/tmp}}/burnin-repro.XXXXXX")
folder={folder}
if [ -d "$folder" ]; then cd "$folder"; fi
python={python}
if [ ! -x "$python" ]; then python=python3; fi
unset PYTEST_ADDOPTS

repro() {{
    exec "${{BURNIN_PYTHON:-$python}}" -m pytest {test} \\
        {options} \\
        --burnin-profile "$work/profile.yaml" --burnin-out "$work/results" \\
        -o addopts= -o "cache_dir=$work/cache" "$@"
}}

cat > "$work/profile.yaml" <<'{end}'
{profile}{end}
repro "$@"
"""


@dataclass(frozen=True)
class Repro:
    python: str
    folder: Path  # where pytest was started
    options: list[str]
    profile_file: Path
    profile_yaml: str
    selection_for: Callable[[str], str]  # what must run to reproduce a test

    def command(self, test_id: str) -> str:
        profile = ["--burnin-profile", str(self.profile_file)]
        return shlex.join(["pytest", self.selection_for(test_id), *self.options, *profile])

    def script(self, test_id: str) -> str:
        end = "END_OF_PROFILE"
        while end in self.profile_yaml:
            end += "_"
        return _SCRIPT.format(
            folder=shlex.quote(str(self.folder)),
            python=shlex.quote(self.python),
            test=shlex.quote(self.selection_for(test_id)),
            options=shlex.join(self.options),
            profile=self.profile_yaml,
            end=end,
        )
