"""The files in deploy/ that repeat something of the package must agree with it."""

import ast
import json
import subprocess
import sys
import tomllib
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kvrelay import __version__
from kvrelay.launch import launcher
from tests.plan.test_plan import COSTS, TRAFFIC

ROOT = Path(__file__).parents[2]
COORDINATOR = ROOT / "deploy/coordinator"


def dependencies(folder):
    lines = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]
    return {Requirement(line).name: line for line in lines}


def imported_modules(package):
    for file in (ROOT / "src/kvrelay" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def imported_by(*packages):
    """Those of the main project's dependencies that these packages import."""
    owners = packages_distributions()
    modules = {module for package in packages for module in imported_modules(package)}
    names = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    return {name: line for name, line in dependencies(ROOT).items() if name in names}


def test_each_project_has_just_the_dependencies_that_its_code_imports():
    assert dependencies(ROOT) == imported_by(".")
    front_end = "core", "http", "discovery", "coordinator", "launch", "cli/status", "testing/chaos"
    needed = imported_by(*front_end)
    assert dependencies(COORDINATOR) == needed


@pytest.fixture(scope="module")
def bare_path(tmp_path_factory):
    """A PYTHONPATH for `python -S`: kvrelay, and what the coordinator's project would install."""
    site = tmp_path_factory.mktemp("site")
    names = list(dependencies(COORDINATOR))
    for name in names:
        installed = distribution(name)
        for entry in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / entry).exists():
                (site / entry).symlink_to(installed.locate_file(entry))
        for needed in map(Requirement, installed.requires or ()):
            applies = not needed.marker or needed.marker.evaluate({"extra": ""})
            if applies and needed.name not in names:
                names.append(needed.name)
    assert not (site / "torch").exists()
    return f"{ROOT / 'src'}:{site}"


def test_the_coordinators_project_is_enough_to_serve_measure_and_plan(
    bare_path, start_kvrelay, tmp_path
):
    cluster = start_kvrelay(context_servers={"router": {"type": "kv_cache_aware"}})
    coordinator = cluster.coordinator
    env = coordinator.launch.env | {"PYTHONPATH": bare_path}
    kvrelay = [sys.executable, "-S", "-m", "kvrelay"]

    def run(flags):
        done = subprocess.run([*kvrelay, *flags.split()], env=env, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.stdout if done.returncode == 0 else done.stderr

    coordinator.kill()
    with coordinator.launch.log_file.open("a") as log:
        argv = [*kvrelay, "coordinator", "-c", str(coordinator.launch.config_file)]
        coordinator.process = launcher.execute(argv, env=env, output=log.fileno())
    cluster.wait_ready()
    assert cluster.complete("Hello").tokens == cluster.reference("Hello").tokens

    assert json.loads(run(f"status --url {cluster.url} --json"))["state"] == "serving"
    served = run(f"bench serve --url {cluster.url} --requests 2 --output-tokens 2 --json")
    assert [row["failed"] for row in json.loads(served.splitlines()[-1])["rows"]] == [0]
    COSTS.save(profile := tmp_path / "costs.json")
    assert "Disaggregate" in run(f"plan --profile {profile} {TRAFFIC} --ttft-ms 600 --tpot-ms 11")
    assert "chaos" in run("--help")
    assert "needs torch" in run("bench transfer")


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/kvrelay/Chart.yaml").read_text())
    assert chart["appVersion"] == __version__
