"""Checks a configuration file for what would load, and then fail or disappoint."""

import ipaddress
import logging
import logging.handlers
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kvrelay.cli.doctor import certificates
from kvrelay.cli.doctor.findings import Finding, Level
from kvrelay.core.config import ClusterConfig, Role, api_key, cluster_secret, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.launch.host import count_gpus

_SECTIONS: dict[Role, str] = {"ctx": "context_servers", "gen": "generation_servers"}


def check(file: Path) -> list[Finding]:
    """Nothing is contacted, and no model is loaded."""
    log, heard = logging.getLogger("kvrelay.core.config"), logging.handlers.BufferingHandler(100)
    log.addHandler(heard)
    try:
        config = load_config(file)
    except ConfigError as error:
        return [_finding("problem", str(error))]
    finally:
        log.removeHandler(heard)
    found = [_finding("warning", record.getMessage()) for record in heard.buffer]
    found += *_addresses(config), *_exposure(config), *_pairing(config), *_leases(config)
    found += certificates.check(config)
    for role in _SECTIONS:
        found += _workers(config, role)
    if all(finding.level != "problem" for finding in found):
        listed = " and ".join(f"{config.section(role).num_to_start} {role}" for role in _SECTIONS)
        workers = "workers from etcd" if config.disagg_cluster else listed
        found.insert(0, _finding("ok", f"{file}: {config.model} on {workers}"))
    return list(dict.fromkeys(found))


def _addresses(config: ClusterConfig) -> Iterator[Finding]:
    urls = [f"{config.hostname}:{config.port}"]
    for role, name in _SECTIONS.items():
        urls += config.section(role).urls
        if not config.section(role).urls and not config.disagg_cluster:
            text = f"no {role} workers are listed, so only `kvrelay up` can use this file"
            yield _finding("warning", text, f"set {name}.urls, or disagg_cluster")
    for url, count in Counter(url.replace("localhost:", "127.0.0.1:") for url in urls).items():
        if count > 1:
            yield _finding("problem", f"{count} processes are at {url}", "give each its own port")
    ctx = config.context_servers
    hosts = [url.rpartition(":")[0] for url in ctx.urls]
    if ctx.cache_transceiver_config.control_port and len(set(hosts)) < len(hosts):
        text = "ctx workers on one host cannot share a control_port"
        yield _finding("problem", text, "leave it out, or give each worker a file of its own")


def _exposure(config: ClusterConfig) -> Iterator[Finding]:
    for process in config, config.context_servers, config.generation_servers:
        if _is_loopback(process.hostname):
            continue
        level: Level = "warning" if process.allow_insecure_bind else "problem"
        if process is config and not (api_key() or config.tenants):
            text = f"{process.hostname} is beyond loopback, and there is no API key"
            yield _finding(level, text, "set KVRELAY_API_KEY")
        if process is not config and not (cluster_secret() or config.secret_variables()):
            text = f"{process.hostname} is beyond loopback, and there is no secret"
            yield _finding(level, text, "set KVRELAY_CLUSTER_SECRET, the same for every process")
        if process.enable_fault_injection:
            yield _finding("warning", "enable_fault_injection is on beyond loopback")


def _pairing(config: ClusterConfig) -> Iterator[Finding]:
    ctx, gen = config.context_servers, config.generation_servers
    if ctx.dtype != gen.dtype:  # `auto` may come to the same
        level: Level = "warning" if "auto" in (ctx.dtype, gen.dtype) else "problem"
        text = f"dtype is {ctx.dtype} on ctx and {gen.dtype} on gen, and must be equal to pair"
        yield _finding(level, text, "set it once, at the top of the file")
    if ctx.model != gen.model:
        text = f"model is {ctx.model} on ctx and {gen.model} on gen"
        yield _finding("warning", f"{text}: they pair only if the weights are the same")


def _leases(config: ClusterConfig) -> Iterator[Finding]:
    ctx, gen = (config.section(role).cache_transceiver_config for role in _SECTIONS)
    if ctx.max_lease_ms and ctx.max_lease_ms <= gen.queue_timeout_ms:
        text = (
            f"ctx ends a lease after {ctx.max_lease_ms} ms (max_lease_ms), but gen lets a request "
            f"wait for {gen.queue_timeout_ms} ms (queue_timeout_ms), so load alone can fail it"
        )
        yield _finding("warning", text, "leave max_lease_ms out, or lower queue_timeout_ms")


def _workers(config: ClusterConfig, role: Role) -> Iterator[Finding]:
    section, name = config.section(role), _SECTIONS[role]
    if section.num_instances not in (None, section.num_to_start):
        text = f"{name} have num_instances: {section.num_instances}, which is not followed"
        yield _finding("warning", text, "make it the number of urls, and at least 1")
    if section.router.type == "kv_cache_aware" and not section.kv_cache_config.enable_block_reuse:
        text = f"{name} are routed by cache, and keep none"
        yield _finding("warning", text, "set kv_cache_config.enable_block_reuse")
    remote = [url for url in section.urls if not _is_loopback(url.rpartition(":")[0])]
    if remote and _is_loopback(section.hostname) and section.engine == "kvrelay":
        text = f"{name} listen on {section.hostname}, so {remote[0]} cannot be reached"
        yield _finding("warning", text, "set hostname, or start them with --host")
    if remote:  # this host's files and GPUs say nothing of theirs
        return
    if section.model.startswith(("/", ".", "~")) and not Path(section.model).is_dir():
        yield _finding("problem", f"the model's folder {section.model} does not exist")
    if section.device.startswith("cuda"):
        needed = int(section.device.partition(":")[2] or 0) + section.num_ranks
        if needed > (present := count_gpus()):
            text = f"{name} need cuda:{needed - 1}, and this host has {present} GPUs"
            yield _finding("problem", text, "change device or tensor_parallel_size")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _finding(level: Level, text: str, *mends: str) -> Finding:
    return Finding(level, "configuration", text, mends)
