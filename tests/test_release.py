"""Programs and files written against the release keep working.

The folder release/ records what the release's manual showed. A later release may only add to it.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import msgspec
import pytest
import typer
import yaml

from kvrelay.cli import make_app
from kvrelay.core.config import load_config
from kvrelay.testing import Call

RELEASE = Path(__file__).parent / "release"


def released(name):
    return yaml.safe_load((RELEASE / f"{name}.yaml").read_text())


@pytest.mark.parametrize(("module", "names"), released("names").items(), ids=released("names"))
def test_names_are_importable_from_where_they_were(module, names):
    found = importlib.import_module(module)
    assert [name for name in names if not hasattr(found, name)] == []


SIGNATURES = {
    f"{module}:{name}": signature
    for module, signatures in released("signatures").items()
    for name, signature in signatures.items()
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_calls_take_the_arguments_that_they_took(name):
    then = ast.parse(f"def released{SIGNATURES[name]}: ...").body[0].args
    now = inspect.signature(pkgutil.resolve_name(name))
    positional = [argument.arg for argument in then.args]
    keywords = [argument.arg for argument in then.kwonlyargs]
    needed = positional[: len(positional) - len(then.defaults)]
    needed += [key for key, default in zip(keywords, then.kw_defaults, strict=True) if not default]
    rest = ["one", "more"] if then.vararg else []
    keywords += ["any_other_keyword"] if then.kwarg else []

    now.bind(**dict.fromkeys(needed))
    now.bind(**dict.fromkeys(positional + keywords))
    bound = now.bind(*positional, *rest, **dict.fromkeys(keywords)).arguments
    assert [bound.get(key) for key in positional] == positional


@pytest.mark.parametrize("line", released("commands"))
def test_commands_have_their_flags(line):
    words = line.split()[1:]
    command = typer.main.get_command(make_app(words))
    for word in words:
        command = command.commands[word]
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    assert set(released("commands")[line]) <= flags


@pytest.mark.parametrize("file", released("settings"))
def test_cluster_files_load_whole(file):
    config = msgspec.to_builtins(load_config(RELEASE / "configs" / file))
    then = released("settings")[file]
    assert {key: functools.reduce(dict.get, key.split("."), config) for key in then} == then


def test_tensorrt_llms_keys_still_load():
    for path, keys in released("trtllm-keys").items():
        settings = dict.fromkeys(keys)
        if path == "disagg_cluster":
            settings["cluster_uri"] = "etcd://127.0.0.1:2379"
        for section in reversed(path.split(".") if path else []):
            settings = {section: settings}
        assert load_config(None, settings).context_servers.engine == "kvrelay"


@pytest.mark.kvrelay(env={"KVRELAY_API_KEY": "key"})
def test_routes_exist_and_keep_their_guards(kvrelay_cluster):
    def status(server, route):
        method, path = route.split()
        call = Call(method, server.url + path, None, {}, timeout=30)
        try:
            return call.status
        finally:
            call.close()

    for server in kvrelay_cluster.servers:
        then = released("routes")["coordinator" if server.role == "coordinator" else "worker"]
        assert {route: status(server, route) for route in then} == then, server.name
