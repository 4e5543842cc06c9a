import asyncio
import contextlib
import ssl
import subprocess
from pathlib import Path

import aiohttp
import pytest

from kvrelay.core.config import MembershipConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.discovery.etcd import check_credentials, stay_registered, watch_members
from kvrelay.launch.host import reserve_port
from tests.coordinator.scripted_vllm import ScriptedVllm
from tests.coordinator.stage import ScriptedWorker, Stage, until


def background(stage, coroutine):
    """Runs it until the returned function is awaited, or the stage ends."""
    task = asyncio.create_task(coroutine)

    async def end():
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    stage.push_async_callback(end)
    return end


async def test_workers_join_and_leave_and_serving_outlives_etcd(etcd):
    async def join(role, membership):
        worker = ScriptedWorker(role)
        await worker.start()
        stage.push_async_callback(worker.server.stop)
        return worker, background(stage, stay_registered(membership, role, worker.url))

    async def knows(workers, etcd_reachable):
        async def agrees():
            info = await stage.get("/cluster_info")
            seen = {(w["url"], w["state"]) for w in info["workers"]}, info["etcd_reachable"]
            return seen == ({(worker.url, "serving") for worker in workers}, etcd_reachable)

        await until(agrees)

    async with Stage() as stage:
        spare, address = (
            f"127.0.0.1:{stage.enter_context(reserve_port()).getsockname()[1]}" for _ in range(2)
        )
        settings = {"cluster_uri": f"etcd://{spare},{address}", "heartbeat_interval_sec": 0.1}
        ours = MembershipConfig(**settings)
        await stage.start(ctx=(), gen=(), disagg_cluster=settings)
        (ctx, _), (gen, deregister) = await join("ctx", ours), await join("gen", ours)
        await join("gen", MembershipConfig(cluster_name="another", **settings))
        for no_address in "[1:2]:80", "127.0.0.1:99999":
            background(stage, stay_registered(ours, "gen", no_address))
        await asyncio.to_thread(etcd.start, address)
        await knows([ctx, gen], True)

        etcd.kill()
        await knows([ctx, gen], False)
        assert (await stage.complete()).status == 200

        late, _ = await join("gen", ours)
        await asyncio.to_thread(etcd.start, address)
        await knows([ctx, gen, late], True)
        listings = []
        background(stage, watch_members(ours, listings.append, print))
        everyone = dict.fromkeys([("ctx", ctx.url), ("gen", gen.url), ("gen", late.url)])
        await until(lambda: everyone in listings)

        await deregister()
        await gen.die()
        await knows([ctx, late], True)
        assert (await stage.complete()).status == 200


@pytest.fixture
def address():
    with reserve_port() as holder:
        yield f"127.0.0.1:{holder.getsockname()[1]}"


async def first_word(**settings):
    """The first listing that is not empty, or else the first complaint."""
    heard = []
    async with contextlib.AsyncExitStack() as stack:
        background(stack, watch_members(MembershipConfig(**settings), heard.append, heard.append))
        await until(lambda: any(heard))
    return next(filter(None, heard))


async def test_a_vllm_server_is_found_with_its_side_port_and_again_when_that_changes(etcd, address):
    await asyncio.to_thread(etcd.start, address)
    settings = {"cluster_uri": f"etcd://{address}"}
    async with Stage() as stage:
        await stage.start_vllm(ctx=(), gen=(), disagg_cluster=settings)
        ctx, gen, side_port = ScriptedVllm("ctx"), ScriptedVllm("gen"), ScriptedVllm("gen")
        for server in ctx, gen, side_port:
            await server.start()
            stage.push_async_callback(server.server.stop)

        async def register(server, admin_url):
            async def is_known():
                workers = (await stage.get("/cluster_info"))["workers"]
                found = [(w["admin_url"], w["state"]) for w in workers if w["url"] == server.url]
                return found == [(admin_url, "serving")]

            membership = MembershipConfig(**settings)
            background(stage, stay_registered(membership, server.role, server.url, admin_url))
            await until(is_known)

        for server, admin in (ctx, ctx), (gen, gen), (gen, side_port):
            await register(server, admin.url)
        assert (await stage.complete()).status == 200


async def test_an_etcd_without_its_gateway_is_not_called_unreachable(etcd, address):
    assert "unreachable" in await first_word(cluster_uri=f"etcd://{address}")
    await asyncio.to_thread(etcd.start, address, **{"enable-grpc-gateway": False})
    async with Stage() as stage:
        await stage.start(ctx=(), gen=(), disagg_cluster={"cluster_uri": f"etcd://{address}"})

        async def explains():
            warnings = (await stage.get("/cluster_info?details=1"))["warnings"]
            return "add `enable-grpc-gateway: true`" in str(warnings)

        await until(explains)


def certificate(folder, subject):
    """The files of one that signs itself, and of its key."""
    folder.mkdir()
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    make = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj {subject}"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return cert, key


async def test_tls_and_a_password(etcd, address, tmp_path, monkeypatch):
    cert, key = certificate(tmp_path / "nameless", "/O=kvrelay")
    named, its_key = certificate(tmp_path / "named", "/CN=root")
    (trusted := tmp_path / "ca.pem").write_text(Path(cert).read_text() + Path(named).read_text())
    files = {"cert-file": cert, "key-file": key, "trusted-ca-file": str(trusted)}
    files["client-cert-auth"] = True
    security = {"client-transport-security": files, "bcrypt-cost": 4}
    await asyncio.to_thread(etcd.start, address, scheme="https", **security)
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)
    async with aiohttp.ClientSession(f"https://{address}", raise_for_status=True) as session:
        for path, body in {
            "user/add": {"name": "root", "password": "sésame"},
            "role/add": {"name": "root"},
            "user/grant": {"user": "root", "role": "root"},
            "enable": {},
        }.items():
            (await session.post(f"/v3/auth/{path}", json=body, ssl=context)).close()

    right = {"cluster_uri": f"etcds://{address}", "username": "root"}
    right |= {"ca_file": cert, "cert_file": cert, "key_file": key}
    monkeypatch.setenv("KVRELAY_ETCD_PASSWORD", "sésame\n")
    async with contextlib.AsyncExitStack() as stack:
        background(stack, stay_registered(MembershipConfig(**right), "gen", "127.0.0.1:1"))
        assert await first_word(**right) == {("gen", "127.0.0.1:1"): None}
    assert "not trusted" in await first_word(**right | {"ca_file": None})
    assert "cert_file needed" in await first_word(**right | {"cert_file": None, "key_file": None})
    assert "has no CN" in await first_word(**right | {"cert_file": named, "key_file": its_key})
    assert "user name is empty" in await first_word(**right | {"username": None})
    assert "etcds://" in await first_word(cluster_uri=f"etcd://{address}")
    monkeypatch.setenv("KVRELAY_ETCD_PASSWORD", "wrong")
    assert "invalid user ID or password" in await first_word(**right)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cluster_uri": "etcd://127.0.0.1", "ca_file": "ca.pem"}, "start cluster_uri with etcds"),
        ({"ca_file": "/no/ca.pem"}, "cannot load ca_file /no/ca.pem: No such file"),
        ({"cert_file": __file__}, "cannot load cert_file"),
        ({"key_file": "key.pem"}, "needs its cert_file"),
        ({"username": "root"}, "set KVRELAY_ETCD_PASSWORD"),
    ],
)
def test_credentials_that_cannot_work_are_refused_at_the_start(settings, cause):
    membership = {"cluster_uri": "etcds://127.0.0.1"} | settings
    with pytest.raises(ConfigError, match=cause):
        check_credentials(load_config(None, {"disagg_cluster": membership}).disagg_cluster)
