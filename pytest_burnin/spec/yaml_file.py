"""A YAML file that remembers the line of each key, and refuses a key that is given twice."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pytest_burnin.results.printable import marked_encoding
from pytest_burnin.spec.errors import SpecError

Place = tuple[str | int, ...]

_MOST_BYTES = 4 * 2**20
_MOST_VALUES = 200_000  # with aliases expanded
_DEEPEST = 20


def read_at_most(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        raise SpecError(str(path), f"cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(raw) > most_bytes:
        raise SpecError(str(path), f"is larger than {most_bytes // 2**20} MiB")
    return raw


def decode(raw: bytes) -> str:
    encoding = marked_encoding(raw)
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        text = raw.decode(encoding or "cp1252", errors="replace")
    # Text pasted from a web page is indented with no-break spaces.
    return text.replace("\N{NO-BREAK SPACE}", " ")


class _TextLoader(yaml.SafeLoader):
    """Reads 007, 1E5 and no as they were written."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in known if tag.endswith((":null", ":merge"))]
    for first, known in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


class YamlFile:
    def __init__(self, path: Path, as_text: bool = False, is_shipped: bool = False) -> None:
        self._loader: Any = _TextLoader if as_text else yaml.SafeLoader
        if is_shipped and yaml.__with_libyaml__:  # ten times as quick, but its errors say less
            self._loader = yaml.CSafeLoader
        self.path = path
        self.blanks: set[Place] = set()  # keys that are followed by nothing at all
        self._lines: dict[Place, int] = {}
        self._values = 0
        self.data = self._parse(decode(read_at_most(path, _MOST_BYTES)))

    def where(self, place: Sequence[str | int] = ()) -> str:
        """`file:line` of `place`, or of the nearest thing around it."""
        place = tuple(place)
        while place and place not in self._lines:
            place = place[:-1]
        return f"{self.path}:{self._lines.get(place, 1)}"

    def _parse(self, text: str) -> Any:
        try:
            loader = self._loader(text)
            root = loader.get_single_node()
            if root is None:
                return None
            self._index(root, ())
            return loader.construct_document(root)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = f"not valid YAML: {error.problem}"
            if "\\t" in str(error.problem):
                problem += "; use spaces, not tabs"
            elif error.context and error.context_mark:
                problem += f" ({error.context} on line {error.context_mark.line + 1})"
            raise SpecError(f"{self.path}:{line}", problem) from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            first_line = str(error).partition("\n")[0]
            raise SpecError(str(self.path), f"not valid YAML: {first_line}") from None

    def _index(self, node: yaml.Node, place: Place) -> None:
        self._values += 1
        if self._values > _MOST_VALUES or len(place) > _DEEPEST:
            raise SpecError(self.where(place), "too many or too deeply nested values or aliases")
        if isinstance(node, yaml.SequenceNode):
            for index, child in enumerate(node.value):
                self._lines[(*place, index)] = child.start_mark.line + 1
                self._index(child, (*place, index))
        elif isinstance(node, yaml.MappingNode):
            for key, child in node.value:
                inner, line = (*place, str(key.value)), key.start_mark.line + 1
                if inner in self._lines:
                    raise SpecError(
                        f"{self.path}:{line}",
                        f"duplicate key {key.value!r}, first given on line {self._lines[inner]}; "
                        "merge the two, or remove one",
                    )
                self._lines[inner] = line
                self._index(child, inner)
        elif node.value == "":
            self.blanks.add(place)
