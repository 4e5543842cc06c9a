import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kvrelay
from kvrelay.cli import main
from kvrelay.core.config import load_config
from kvrelay.core.network import bearer
from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_port
from kvrelay.testing import Cluster, Server, default_model, wait_until

CONFIGS = Path(__file__).parents[2] / "configs"
KVRELAY = [sys.executable, "-m", "kvrelay"]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, capsys.readouterr()


def test_version(capsys):
    code, output = run(capsys, "--version")
    assert (code, output.out) == (0, f"kvrelay {kvrelay.__version__}\n")


def test_help_lists_the_commands_without_importing_what_they_need():
    command = [sys.executable, "-X", "importtime", "-m", "kvrelay", "bench", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("transfer", "serve", "router"))
    assert not re.search(r"\| +(torch|transformers|libucx)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    "command", ["up", "ctx --port=1", "gen --port=1", "coordinator", "chaos", "bench serve"]
)
def test_a_misspelt_key_is_named_with_the_nearest(capsys, tmp_path, command):
    file = tmp_path / "cluster.yaml"
    file.write_text("cache_transceiver_config: {kv_transfer_timout_ms: 5}")
    code, output = run(capsys, *command.split(), "-c", file)
    assert code == 1
    assert re.search(r"error: .*kv_transfer_timout_ms.*kv_transfer_timeout_ms", output.err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("up -c absent.yaml", "absent.yaml"),
        ("up --device tpu", "device"),
        ("ctx", "--port"),
        ("chaos --kinds earthquake", "earthquake"),
        ("chaos --url {closed} --style both", "--style"),
        ("chaos --url {closed}", "refused"),
        ("chaos --url http://127.0.0.1:port", "port"),
        ("chaos --url 127.0.0.1:70000", "out of range"),
        ("bench serve --url {closed}", "/v1/models"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_traceback(capsys, arguments, cause):
    with reserve_port() as holder:
        closed = f"127.0.0.1:{holder.getsockname()[1]}"
        code, output = run(capsys, *arguments.format(closed=closed).split())
    assert code == 1
    assert cause in output.err.splitlines()[-1]


@pytest.mark.parametrize("command", ["up", "ctx", "gen", "coordinator"])
def test_a_port_in_use_is_named(tmp_path, command):
    file = tmp_path / "cluster.yaml"
    file.write_text("{}" if command == "up" else (CONFIGS / "cpu.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as taken, (tmp_path / "log").open("w+") as log:
        port = str(taken.getsockname()[1])
        arguments = [command, "-c", str(file), "--port", port, "--model", str(default_model())]
        process = launcher.fork("kvrelay.cli:main", arguments, env=os.environ, output=log.fileno())
        assert process.wait() == 1
    output = (tmp_path / "log").read_text()
    assert f"port {port} is already in use" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("command", ["up", "coordinator"])
def test_a_coordinator_beyond_loopback_needs_an_api_key(tmp_path, command):
    env = os.environ | {"KVRELAY_CLUSTER_SECRET": "guards only the workers", "KVRELAY_API_KEY": ""}
    # The port is taken, so that nothing would be served even if the check were gone.
    with socket.create_server(("127.0.0.1", 0)) as taken, (tmp_path / "log").open("w") as log:
        where = "--host=0.0.0.0", f"--port={taken.getsockname()[1]}"
        for flags in (), ("--allow-insecure-bind",):
            arguments = [command, "-c", str(CONFIGS / "cpu.yaml"), *where, *flags]
            assert launcher.fork("kvrelay.cli:main", arguments, env=env, output=log.fileno()).wait()
    refused, allowed = re.findall("error: .*", (tmp_path / "log").read_text())
    assert "set KVRELAY_API_KEY" in refused
    assert "already in use" in allowed


def test_a_files_secret_guards_servers_whose_environment_has_none(start_kvrelay, monkeypatch):
    monkeypatch.delenv("KVRELAY_CLUSTER_SECRET", raising=False)
    cluster = start_kvrelay(context_servers={"internal_request_auth_key": "in the file"})
    for server in cluster.coordinator, cluster.gen[0]:  # as if each were started by hand
        server.restart(env={"KVRELAY_CLUSTER_SECRET": ""})
    cluster.wait_ready()
    assert cluster.gen[0].secret == "in the file"
    assert cluster.gen[0].get("/stats", headers={"Authorization": ""}).status == 401
    cluster.complete("Hello").ok()


def test_up_serves_with_a_secret_of_its_own_and_ctrl_c_ends_everything(tmp_path, monkeypatch):
    """The real command, and fresh interpreters for all its processes."""
    monkeypatch.delenv("KVRELAY_CLUSTER_SECRET", raising=False)
    log = tmp_path / "log"
    with reserve_port() as holder, log.open("w") as output:
        port = holder.getsockname()[1]
        argv = [*KVRELAY, "up", f"--model={default_model()}", f"--port={port}", "--device=cpu"]
        up = launcher.execute(argv, env=os.environ, output=output.fileno())
        try:
            wait_until(lambda: "ready at" in log.read_text() or not up.running, timeout=240)
            cluster = Cluster.attach(f"127.0.0.1:{port}")
            assert cluster.ctx[0].get("/stats").status == 401
            descendants = psutil.Process(up.pid).children(recursive=True)
            call = cluster.coordinator.send("Hello", max_tokens=200, stream=True)
            next(call.events())
        finally:
            up.signal(signal.SIGINT)
        assert len(call.reply().tokens) == 200
        assert up.wait(60) == 0
    assert len(descendants) >= 3
    wait_until(lambda: all(map(has_ended, descendants)))
    assert "Traceback" not in log.read_text()


def test_up_passes_the_files_tenants_on_at_sighup_and_never_drops_them_all(tmp_path):
    def has(key):
        return coordinator.get("/v1/models", headers=bearer(key)).status == 200

    def list_tenants(*names):
        tenants = {name: {"api_key_file": str(tmp_path / name)} for name in names}
        file.write_text(json.dumps({"tenants": tenants}))

    log, file = tmp_path / "log", tmp_path / "cluster.yaml"
    for name in "ab":
        (tmp_path / name).write_text(f"key-{name}")
    list_tenants("a")
    with reserve_port() as holder, log.open("w") as output:
        url = f"http://127.0.0.1:{(port := holder.getsockname()[1])}"
        argv = [*KVRELAY, "up", f"--model={default_model()}", f"--port={port}", f"--config={file}"]
        up = launcher.execute([*argv, "--device=cpu"], env=os.environ, output=output.fileno())
        coordinator = Server("coordinator", "coordinator", url, url)
        try:
            wait_until(lambda: "ready at" in log.read_text() or not up.running, timeout=240)
            list_tenants("b")
            up.signal(signal.SIGHUP)
            wait_until(lambda: has("key-b") and not has("key-a"))
            list_tenants()
            up.signal(signal.SIGHUP)
            wait_until(lambda: "not reloaded" in log.read_text())
            assert (has("key-b"), has("other")) == (True, False)
        finally:
            up.signal(signal.SIGINT)
        assert up.wait(60) == 0


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_demo_shows_a_hand_off_and_a_timeout(capsys):
    code, output = run(capsys, "demo", "--tiny", "--device=cpu", "--prompt=[/bold] why?")
    assert code == 0
    assert "> [/bold] why?" in output.out
    assert re.search(r"hand-off: [\d,]+ bytes in [\d.]+ ms over cma .* UCX", output.out)
    assert re.search(r"held on ctx: [1-9].*\n.*held on ctx: 0.*timed out: 1\n.*504", output.out)
    assert not any(psutil.pid_exists(int(pid)) for pid in re.findall(r"pid (\d+)", output.out))


@pytest.mark.parametrize("name", ["cpu", "cache-aware", "faults"])
def test_the_example_files_load_without_a_warning(caplog, name):
    config = load_config(CONFIGS / f"{name}.yaml")
    assert (config.context_servers.urls[0], caplog.messages) == ("127.0.0.1:8001", [])


def test_a_tensorrt_llm_file_serves_after_one_warning(caplog, start_kvrelay):
    with caplog.at_level(logging.WARNING):
        cluster = start_kvrelay(
            CONFIGS / "trtllm-disagg_config.yaml", model=str(default_model()), device="cpu"
        )
    (warning,) = caplog.messages
    assert "disable_overlap_scheduler" in warning
    assert "cache_transceiver_config.backend" not in warning
    assert cluster.config.context_servers.cache_transceiver_config.timeout == 30
    assert cluster.complete("Hello").tokens == cluster.reference("Hello").tokens


@pytest.mark.parametrize(
    ("arguments", "setting", "cause"),
    [
        ("plan --rate 1 --input-tokens 9 --output-tokens 9 --ttft-ms 9 --tpot-ms 9", "", "alone"),
        ("bench serve --mode plain", "", "need a pair"),
        ("coordinator", "tokenizer_revision: main", "no tokenizer_revision"),
    ],
)
def test_what_sglang_cannot_do_is_refused_by_name(capsys, tmp_path, arguments, setting, cause):
    (file := tmp_path / "cluster.yaml").write_text(f"engine: sglang\n{setting}")
    with pytest.raises(SystemExit):
        main([*arguments.split(), "-c", str(file)])
    assert cause in capsys.readouterr().err
