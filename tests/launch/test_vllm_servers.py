"""How vLLM servers are started. A small program stands in for vLLM, and notes what it finds."""

import json
import os

import pytest

from kvrelay.core.config import WorkerConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.integrations.vllm.launch import arguments, visible_gpus
from kvrelay.launch.cluster import LocalCluster
from kvrelay.launch.server import ServerProcess

STAND_IN = """
import http.server, os, pathlib, sys

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

port = next(arg.removeprefix("--port=") for arg in sys.argv if arg.startswith("--port="))
pathlib.Path(os.environ["NOTES"], port).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
http.server.HTTPServer(("127.0.0.1", int(port)), Health).serve_forever()
"""


@pytest.mark.parametrize(
    ("inherited", "settings", "visible"),
    [
        (None, {"device": "cuda:1", "tensor_parallel_size": 2}, "1,2"),
        ("2,3", {"device": "cuda:0"}, "2"),
        ("2,3", {"device": "cuda:1"}, "3"),
        ("7, GPU-8932f937, 4", {"device": "cuda:1", "tensor_parallel_size": 2}, "GPU-8932f937,4"),
        ("2,3", {"device": "auto"}, None),
    ],
)
def test_a_device_is_a_place_in_the_inherited_list(monkeypatch, inherited, settings, visible):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert visible_gpus(WorkerConfig(**settings)).get("CUDA_VISIBLE_DEVICES") == visible


@pytest.mark.parametrize("inherited", ["2,3", ""])
def test_a_device_past_the_inherited_list_is_refused(monkeypatch, inherited):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    with pytest.raises(ConfigError, match="cuda:2 is not among CUDA_VISIBLE_DEVICES"):
        visible_gpus(WorkerConfig(device="cuda:1", tensor_parallel_size=2))


def flags_of(**settings):
    ports = {"urls": ["127.0.0.1:1"], "admin_urls": ["127.0.0.1:2"]}
    config = load_config(None, {"engine": "vllm", **ports, **settings})
    return dict(flag.partition("=")[::2] for flag in arguments(config.context_servers, "ctx", 1))


def test_settings_that_choose_the_answers_reach_vllm():
    chosen = {"revision": "a", "tokenizer": "b", "tokenizer_revision": "c"}
    flags = flags_of(**chosen, use_generation_config=False, kv_cache_config={"dtype": "fp8"})
    names = "revision", "tokenizer", "tokenizer-revision", "generation-config", "kv-cache-dtype"
    assert [flags[f"--{name}"] for name in names] == ["a", "b", "c", "vllm", "fp8"]


def test_vllm_publishes_its_events_only_if_the_file_asks():
    assert "--kv-events-config" not in flags_of()
    asked = {"enable_kv_cache_events": True, "endpoint": "tcp://*:6000"}
    flags = flags_of(kv_cache_config={"kv_events_config": asked})
    assert json.loads(flags["--kv-events-config"]).items() >= asked.items()


def test_servers_that_share_a_gpu_start_in_turn(tmp_path):
    (package := tmp_path / "vllm" / "entrypoints" / "cli").mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").touch()
    (package / "main.py").write_text(STAND_IN)
    events = []

    class Watched(ServerProcess):
        def start(self):
            events.append(f"start {self.name}")
            super().start()

        def is_healthy(self):
            if (healthy := super().is_healthy()) and f"{self.name} is up" not in events:
                events.append(f"{self.name} is up")
            return healthy

    config = load_config(None, {"engine": "vllm"})
    workers = [{"device": device} for device in ("cuda:0", "cuda:0", "cuda:1")]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "NOTES": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3"}
    with LocalCluster(Watched, config, ctx=workers, gen=0, env=env) as cluster:
        visible = [(tmp_path / str(server.port)).read_text() for server in cluster.ctx]
    assert visible == ["2", "2", "3"]
    assert events[:2] == ["start ctx0", "start ctx2"]
    assert events.index("ctx0 is up") < events.index("start ctx1")


def test_the_connector_is_completed_inside_a_multiconnector_of_the_users():
    children = [
        {"kv_connector": "KVRelayConnector", "kv_connector_extra_config": {"staging_mib": 7}},
        {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"},
    ]
    given = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": children},
    }

    flags = flags_of(engine_args=["--kv-transfer-config", json.dumps(given), "--seed=1"])

    outer = json.loads(flags["--kv-transfer-config"])
    ours, theirs = outer["kv_connector_extra_config"]["connectors"]
    assert (outer["kv_role"], ours["kv_role"], ours["kv_port"]) == ("kv_both", "kv_producer", 2)
    assert ours["kv_connector_extra_config"].items() > {"staging_mib": 7}.items()
    assert (theirs, flags["--seed"]) == (children[1], "1")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ('{"kv_connector": "KVRelayConnector", "kv_port": 9}', "kv_port"),
        ("KVRelayConnector", "JSON"),
    ],
)
def test_a_transfer_config_that_cannot_work_is_refused(given, cause):
    with pytest.raises(ConfigError, match=cause):
        flags_of(engine_args=[f"--kv-transfer-config={given}"])
