"""The suites and the examples use only what a site's check may use, and the manual lists it."""

import ast
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
FILES = sorted([*CHECKOUT.glob("suites/*/*.py"), *CHECKOUT.glob("examples/*.py")])
SUBJECTS = [
    f"pytest_burnin.checks.{file.parent.name}"
    for file in sorted(CHECKOUT.glob("pytest_burnin/checks/*/__init__.py"))
]
PUBLIC = {
    name: getattr(import_module(name), "__all__", []) for name in ("pytest_burnin", *SUBJECTS)
}
FIXTURES = {"server", "gpus", "gpu", "rack", "cluster", "fleet", "gate", "evidence", "burnin"}


def words_in_code(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", page.read_text()))))


DOCUMENTED = words_in_code(CHECKOUT / "docs/writing-a-check.md") | words_in_code(
    CHECKOUT / "docs/reference/api.md"
)


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name.startswith("pytest_burnin"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pytest_burnin"):
            if node.module != "pytest_burnin.training":  # it imports torch, and only public names
                public = PUBLIC.get(node.module, ())
                yield from (each.name for each in node.names if each.name not in public)
        elif isinstance(node, ast.Attribute):
            is_of_a_fixture = getattr(node.value, "id", None) in FIXTURES
            if re.match(r"_(?!_)", node.attr) or (is_of_a_fixture and node.attr not in DOCUMENTED):
                yield node.attr


def test_the_suites_and_examples_use_nothing_private():
    assert len(FILES) > 20
    found = {str(file): uses for file in FILES if (uses := list(private_uses(file.read_text())))}
    assert found == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from pytest_burnin.targets.gpus import Gpus", "Gpus"),
        ("from pytest_burnin.checks.compute import matmul", "matmul"),
        ("import pytest_burnin.gates", "pytest_burnin.gates"),
        ("burn._types", "_types"),
        ("gpus.access", "access"),
    ],
)
def test_a_private_use_is_found(source, name):
    assert list(private_uses(source)) == [name]


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_exists_and_is_documented(package):
    module = import_module(package)
    assert [name for name in PUBLIC[package] if not hasattr(module, name)] == []
    assert set(PUBLIC[package]) - DOCUMENTED == set()
    assert not hasattr(module, "no_such_name")


def test_importing_a_subject_loads_none_of_the_heads_modules():
    program = f"import sys, {', '.join(SUBJECTS)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name for name in loaded if name.startswith("pytest_burnin")}
    assert ours == {*PUBLIC, "pytest_burnin.checks"}


@pytest.mark.parametrize(
    ("file", "private"),
    [
        ("suites/l10/test_compute.py", "pytest_burnin.checks.compute.matmul"),
        ("examples/another.py", "pytest_burnin.targets.gpus"),
    ],
)
def test_import_linter_refuses_a_private_import(need, tmp_path, file, private):
    for folder in ("suites", "examples"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    with (tmp_path / file).open("a") as source:
        print(f"import {private}", file=source)
    linter = need(str(Path(sys.executable).with_name("lint-imports")), "lint-imports")
    options = ["--config", CHECKOUT / "pyproject.toml", "--contract=public", "--no-cache"]
    ran = subprocess.run([linter, *options], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1
    assert re.findall(r"-> (pytest_burnin\S*)", " ".join(ran.stdout.split())) == [private]
