"""The files in deploy/ that repeat something of the package must agree with it."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import yaml

from kvrelay import __version__

ROOT = Path(__file__).parents[2]


def dependencies(folder):
    return set(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"])


def imported_by(*packages):
    for package in packages:
        for file in (ROOT / "src/kvrelay" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module.partition(".")[0]


def test_the_coordinators_project_has_each_dependency_that_its_code_imports():
    modules = set(imported_by("core", "api", "coordinator", "launch", "cli/status"))
    modules -= {"kvrelay", *sys.stdlib_module_names}
    owners = packages_distributions()
    names = {name.lower().replace("_", "-") for module in modules for name in owners[module]}
    needed = {line for line in dependencies(ROOT) if re.match(r"[\w-]+", line)[0] in names}
    assert dependencies(ROOT / "deploy/coordinator") == needed


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/kvrelay/Chart.yaml").read_text())
    assert chart["appVersion"] == __version__
