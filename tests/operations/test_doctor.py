import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvrelay.cli.doctor import fabric, host, settings, transport
from tests.deployment.network import Network

CONFIGS = Path(__file__).parents[2] / "configs"


def test_a_sound_host_passes_with_a_measured_rate(kvrelay):
    code, output = kvrelay("doctor", "-c", CONFIGS / "cpu.yaml")
    assert (code, output.splitlines()[-1]) == (0, "No problems found.")
    assert re.search(r"versions +kvrelay .* torch \d.* libucx-cu1", output)
    assert float(re.search(r"cpu hand-off +([\d.]+) GB/s over (?!tcp)", output)[1]) > 0
    assert re.search(r"UCX +1\.\d+\.\d+ from\s+/", output)
    assert "cma/memory" in output


def test_a_variable_that_forces_tcp_is_a_problem_and_is_named(kvrelay, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    code, output = kvrelay("doctor", "--json")
    (found,) = [f for f in json.loads(output)["findings"] if f["subject"] == "cpu hand-off"]
    assert (code, found["level"]) == (1, "problem")
    assert "over tcp" in found["text"]
    assert found["mends"][0].startswith("unset UCX_TLS")


@pytest.mark.gpu
def test_two_processes_on_one_gpu_use_cuda_ipc():
    found = transport.try_out("cuda", {})
    assert (found.level, "over cuda_ipc" in found.text) == ("ok", True)


@pytest.mark.parametrize(
    ("device", "environment", "scope", "mend"),
    [
        ("cpu", {"UCX_TLS": "posix"}, 0, "unset UCX_TLS"),
        ("cpu", {"UCX_TLS": "all"}, 2, "ptrace_scope is 2"),
        ("cuda", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, 3, "expandable_segments"),
        ("cpu", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, 1, "PID and IPC namespaces"),
    ],
)
def test_the_mend_fits_the_cause(tmp_path, device, environment, scope, mend):
    (file := tmp_path / "ptrace_scope").write_text(f"{scope}\n")
    assert mend in transport.mends(device, environment, file)[0]


def test_a_gpu_without_cupy_is_a_problem(monkeypatch):
    import torch

    gpu = SimpleNamespace(name="a GPU", total_memory=2**33)
    cuda = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 1, get_device_properties=lambda _: gpu
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "cupy", None)
    found, missing = host.gpus()
    assert found.text == "a GPU, 8 GiB, CUDA 12.8"
    assert (missing.level, missing.mends) == ("problem", ("pip install cupy-cuda12x",))


def test_an_adapter_that_no_library_can_use_is_a_warning(tmp_path, monkeypatch):
    assert list(fabric.check(tmp_path))[-1].level == "note"
    (tmp_path / "mlx5_0").mkdir()
    *_, found = fabric.check(tmp_path)
    assert (found.level, "tries NIXL" in found.text) == ("note", True)
    monkeypatch.setattr(fabric.nixl, "package", lambda: None)
    *_, found = fabric.check(tmp_path)
    assert (found.level, "cannot use mlx5_0" in found.text) == ("warning", True)


def test_the_link_between_two_doctors_is_measured(kvrelay, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    command = [
        sys.executable,
        "-m",
        "kvrelay",
        "doctor",
        "--listen",
        "--host=127.0.0.1",
        "--port=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        try:
            peer = listener.stdout.readline().split()[-1]
            code, output = kvrelay("doctor", "--peer", peer)
            assert "collected 8 of 8" in listener.stdout.readline()
        finally:
            listener.terminate()
    assert (code, listener.returncode) == (0, 0)
    assert float(re.search(r"link +([\d.]+) GB/s over tcp", output)[1]) > 0

    code, output = kvrelay("doctor", "--peer", peer)
    assert (code, bool(re.search(f"problem +link +{peer}", output))) == (1, True)


def test_it_listens_beyond_loopback_only_with_a_secret(kvrelay, monkeypatch):
    """The port is taken, so a listener that is let through ends too."""
    monkeypatch.delenv("KVRELAY_CLUSTER_SECRET", raising=False)
    monkeypatch.setattr("kvrelay.cli.doctor.trial._BLOCKS", 1)
    with Network() as network, network.switch.entered(), socket.create_server(("", 8190)):
        assert "without a secret: set KVRELAY_CLUSTER_SECRET" in kvrelay("doctor", "--listen")[1]
        assert "already in use" in kvrelay("doctor", "--listen", "--allow-insecure-bind")[1]
        monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", "a secret of the cluster")
        assert "already in use" in kvrelay("doctor", "--listen")[1]


@pytest.mark.parametrize(
    ("text", "level", "cause"),
    [
        ("max_retrys: 1", "problem", "max_retries"),
        ("backend: pytorch", "warning", "do not apply here: backend"),
        ("{}", "warning", "only `kvrelay up`"),
        ("context_servers: {urls: ['localhost:8000']}", "problem", "2 processes"),
        ("hostname: 0.0.0.0", "problem", "no secret"),
        ("{hostname: 0.0.0.0, allow_insecure_bind: true}", "warning", "no secret"),
        ("{hostname: 0.0.0.0, enable_fault_injection: true}", "warning", "enable_fault_injection"),
        ("{dtype: float32, context_servers: {dtype: float16}}", "problem", "float16 on ctx"),
        ("generation_servers: {model: other}", "warning", "other on gen"),
        ("cache_transceiver_config: {max_lease_ms: 90000}", "warning", "load alone can fail"),
        ("context_servers: {urls: ['a:1'], num_instances: 2}", "warning", "num_instances: 2"),
        ("drain_timeout_ms: 2:00", "warning", "`drain_timeout_ms: 2:00` as 120000"),
        ("model: ./absent", "problem", "./absent"),
        ("device: 'cuda:99'", "problem", "cuda:99"),
        ("context_servers: {urls: ['192.0.2.1:8001']}", "warning", "cannot be reached"),
        (
            "context_servers: {urls: ['a:1', 'a:2'], cache_transceiver_config: {control_port: 9}}",
            "problem",
            "control_port",
        ),
        (
            "{router: {type: kv_cache_aware}, kv_cache_config: {enable_block_reuse: false}}",
            "warning",
            "keep none",
        ),
    ],
)
def test_a_file_is_checked(tmp_path, monkeypatch, text, level, cause):
    monkeypatch.delenv("KVRELAY_CLUSTER_SECRET", raising=False)
    (file := tmp_path / "cluster.yaml").write_text(text)
    assert {found.level for found in settings.check(file) if cause in found.text} == {level}


@pytest.mark.parametrize("name", ["cpu", "cache-aware", "faults"])
def test_the_example_files_are_sound(name):
    assert [found.level for found in settings.check(CONFIGS / f"{name}.yaml")] == ["ok"]
