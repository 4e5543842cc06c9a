"""The alert rules and the Grafana dashboard, against real processes and the real promtool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.launch.host import reserve_port
from kvrelay.testing import wait_until
from kvrelay.testing.client import UNREACHABLE

CONFIGS = Path(__file__).parents[2] / "configs"
GROUPS = yaml.safe_load((CONFIGS / "alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
GRAFANA = (CONFIGS / "grafana.json").read_text()
QUERIES = [t["expr"] for panel in json.loads(GRAFANA)["panels"] for t in panel.get("targets", ())]

BY_SOURCE, GEN = "vllm:prompt_tokens_by_source_total", 'job="kvrelay",role="gen",worker="vllm"'

# For each alert, a series with the values that it has when all is well, and those that are not.
TROUBLE = {
    "NoServingWorker": ('coordinator_workers{state="serving"}', "1x20", "0x20"),
    "RequestsFailing": ('coordinator_requests_total{outcome="unavailable"}', "0+1x20", "0+9x20"),
    "ProcessDown": ('up{job="kvrelay"}', "1x20", "0x20"),
    "WorkerOutOfRotation": ('coordinator_workers{state="down"}', "0x20", "1x20"),
    "UnpairedWorkers": ("coordinator_unpaired_workers", "0x20", "1x20"),
    "EtcdUnreachable": ("coordinator_etcd_reachable", "1x20", "0x20"),
    "TransfersFailing": ('transfers_total{outcome="timed_out"}', "0+1x20", "0+9x20"),
    "OldLease": ("oldest_lease_age_seconds", "59x20", "120x20"),
    "BlocksStuck": ("stuck_blocks", "0x20", "4x20"),
    "TcpLink": ('links{transport="tcp"}', "0x20", "1x20"),
    "VllmGenPrefills": (f'{BY_SOURCE}{{{GEN},source="local_compute"}}', "0+1x20", "0+900x20"),
    "Overloaded": ("coordinator_refused_total", "7x20", "0+1x20"),
    "PoolFull": ('blocks{state="held"}', "10x20", "48x20"),
    "Preempting": ("preemptions_total", "7x20", "0+1x20"),
    "LongQueue": ("queue_seconds_sum", "0+9x20", "0+900x20"),
    "SlowFirstToken": ('coordinator_time_to_first_token_seconds_bucket{le="1"}', "0+99x20", "0x20"),
    "RoutingDegraded": ('coordinator_index_degraded{role="ctx"}', "0x20", "1x20"),
}
# The same for a vLLM server, where its own metrics are what shows the trouble.
VLLM_TROUBLE = {
    "PoolFull": (f"vllm:kv_cache_usage_perc{{{GEN}}}", "0.5x20", "0.99x20"),
    "Preempting": (f"vllm:num_preemptions_total{{{GEN}}}", "7x20", "0+1x20"),
    "LongQueue": (f"vllm:request_queue_time_seconds_sum{{{GEN}}}", "0+9x20", "0+900x20"),
}
BACKGROUND = {
    f'{BY_SOURCE}{{{GEN},source="external_kv_transfer"}}': "0+100x20",
    f"vllm:request_queue_time_seconds_count{{{GEN}}}": "0+100x20",
    'vllm:num_preemptions_total{job="another team"}': "0+100x20",
    "queue_seconds_count": "0+100x20",
    'coordinator_requests_total{outcome="invalid_api_key"}': "0+20x20",
    'coordinator_requests_total{outcome="not_found"}': "0+20x20",
    'coordinator_requests_total{outcome="ok"}': "0+100x20",
    'coordinator_requests_total{outcome="invalid_request"}': "0+50x20",
    'transfers_total{outcome="completed"}': "0+100x20",
    'blocks{state="active"}': "50x20",
    "pool_blocks": "100x20",
    'coordinator_time_to_first_token_seconds_bucket{le="10"}': "0+100x20",
    'coordinator_time_to_first_token_seconds_bucket{le="+Inf"}': "0+100x20",
    'coordinator_routed_tokens_total{role="ctx"}': "0+100x20",
    'coordinator_index_degraded{role="gen"}': "1x20",
}


def scrape(server):
    families = text_string_to_metric_families(server.get("/metrics").ok().body)
    return [sample for family in families for sample in family.samples]


def scrape_with_tenants_and_etcd_away(start_kvrelay, holder):
    uri = f"etcd://127.0.0.1:{holder.getsockname()[1]}"
    tenants = {"tenants": {"a": {"api_key_env": "KEY"}}, "env": {"KEY": "a"}}
    cluster = start_kvrelay(ctx=0, gen=0, disagg_cluster={"cluster_uri": uri}, **tenants)
    coordinator = cluster.coordinator
    coordinator.start()

    def answer():
        try:
            return scrape(coordinator)
        except UNREACHABLE:
            return coordinator.check_running()

    return wait_until(answer)


def test_every_metric_and_label_that_they_name_exists(cluster, start_kvrelay):
    cluster.inject("ctx.send", "error", count=1)
    assert cluster.complete(range(1, 100)).ok().attempts == 2
    samples = [sample for server in cluster.servers for sample in scrape(server)]
    with reserve_port() as holder:
        samples += scrape_with_tenants_and_etcd_away(start_kvrelay, holder)
    added_by_prometheus = "instance", "worker"
    labels = {sample.name: {*sample.labels, *added_by_prometheus} for sample in samples}

    assert set(re.findall(r"kvrelay_\w+", GRAFANA)) <= labels.keys()
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        for name, selector in re.findall(r"(kvrelay_\w+)(?:\{(.*?)\})?", query):
            grouping = re.findall(r"(?:by|on) \((.*?)\)", query)
            used = re.findall(r"(\w+)[=!]", selector) + re.findall(r"\w+", " ".join(grouping))
            assert set(used) <= labels[name], query
            for label, value in re.findall(r'(state|outcome)=~?"(.*?)"', selector):
                known = {sample.labels[label] for sample in samples if sample.name == name}
                assert set(value.split("|")) <= known | {"overloaded"}, query


def test_the_coordinator_lists_its_workers_for_prometheus(cluster):
    assert cluster.coordinator.get("/scrape_targets").ok().body == [
        {"targets": [worker["url"]], "labels": {"role": worker["role"], "worker": worker["url"]}}
        for worker in cluster.members()
    ]


def promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("needs Prometheus's promtool on PATH")
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    troubles = [*TROUBLE.items(), *VLLM_TROUBLE.items()]
    well = {name: good for _, (name, good, _) in troubles} | BACKGROUND

    def case(alert=None, changes=None):
        firing = [{"labels": f'{{alertname="Kvrelay{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [
                {"series": re.sub("^(?!up{|vllm:)", "kvrelay_", name), "values": values}
                for name, values in (well | (changes or {})).items()
            ],
            "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": firing}],
        }

    assert [rule["alert"] for rule in RULES] == [f"Kvrelay{alert}" for alert in TROUBLE]
    cases = [case(), *(case(alert, {name: bad}) for alert, (name, _, bad) in troubles)]
    tests = {"rule_files": [str(CONFIGS / "alerts.yaml")], "tests": cases}
    (file := tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    promtool("test", "rules", file)


def test_the_panels_queries_parse(tmp_path):
    queries = (query.replace("$__rate_interval", "1m") for query in QUERIES)
    rules = [{"record": f"panel{at}", "expr": query} for at, query in enumerate(queries)]
    (file := tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]})
    )
    promtool("check", "rules", file)
