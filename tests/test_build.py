"""Bazel's targets declare what their files import."""

import ast
import importlib.metadata
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OURS = {"benchmarks", "tests", "textmix", "textmix_tasks"}


def label(distribution):
    return re.sub(r"[-.]", "_", distribution.lower())


def declared_by(target):
    rule = re.search(rf'(?s)name = "{target}",.*?\n\)', (ROOT / "BUILD").read_text())[0]
    packages = set(re.findall(r"@pip//(\w+)", rule))
    return packages.union(*map(declared_by, re.findall(r'":(library|benchmarks)"', rule)))


def imported_on_loading(path):
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            yield statement.module.partition(".")[0]


def locked():
    lines = (ROOT / "requirements.lock").read_text()
    return set(map(label, re.findall(r"(?m)^([\w.-]+)==", lines)))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "folder"), [("library", "textmix"), ("all_tests", "tests")])
def test_a_target_declares_the_locked_packages_that_its_files_import(target, folder):
    modules = {name for path in (ROOT / folder).rglob("*.py") for name in imported_on_loading(path)}
    distributions = importlib.metadata.packages_distributions()
    declared = declared_by(target)
    undeclared = []
    for module in sorted(modules - OURS - sys.stdlib_module_names):
        providers = set(map(label, distributions.get(module, []))) & locked()
        if providers and not providers & declared:
            undeclared.append(module)
    assert undeclared == []


def test_every_declared_package_is_locked():
    assert set(re.findall(r"@pip//(\w+)", (ROOT / "BUILD").read_text())) <= locked()
