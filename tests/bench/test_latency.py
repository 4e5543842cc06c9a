from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvrelay.bench.latency import counters, servers
from kvrelay.bench.latency.report import Measured, print_tables, summarize
from kvrelay.bench.latency.servers import Lineup, Setup, check_config, installed_peers
from kvrelay.cli import main
from kvrelay.core.config import load_config
from kvrelay.core.errors import KVRelayError
from kvrelay.integrations.vllm import launch
from kvrelay.launch.server import ServerProcess
from kvrelay.loadgen.client import open_session, stream

CONFIGS = Path(__file__).parents[2] / "configs"


def verdict(figure, size, *rounds):
    row = summarize(figure, size, rounds)
    return row["peer"], row["ratio"], row["met"]


def test_a_delay_is_taken_from_plains_in_its_own_round_and_the_quickest_is_the_peer():
    rounds = [
        {"plain": 50, "kvrelay": 60, "pull": 80},
        {"plain": 150, "kvrelay": 160, "push": 170, "both": 190},  # the host has slowed
    ]
    medians = summarize("first_token", 256, rounds)["medians"]
    assert medians == {"plain": 100, "kvrelay": 10, "pull": 30, "push": 20, "both": 40}
    assert verdict("first_token", 256, *rounds) == ("push", 0.5, True)
    assert verdict("first_token", 8192, *rounds) == ("push", 0.5, False)
    assert verdict("first_token", 1000, *rounds) == ("push", 0.5, None)


def test_the_peer_has_the_highest_rate_but_the_lowest_gap():
    figures = {"plain": 12, "kvrelay": 2, "pull": 8, "push": 10}
    assert verdict("requests_per_s", 24, figures) == ("push", 0.2, False)
    assert verdict("p99_gap", 24, figures) == ("pull", 0.25, True)


@pytest.mark.parametrize(
    ("ours", "no_pulls", "met"), [(64, 70, True), (66, 70, False), (64, 60, False)]
)
def test_a_later_turn_must_be_quick_and_no_slower_than_without_pulls(ours, no_pulls, met):
    figures = {"plain": 50, "kvrelay": ours, "no pulls": no_pulls}
    assert verdict("later_turn", 2000, figures) == (None, None, met)


def test_there_is_no_ratio_to_a_peer_that_adds_nothing():
    figures = {"plain": 50, "kvrelay": 45, "pull": 49}
    assert verdict("first_token", 256, figures) == ("pull", None, None)


def test_a_table_has_the_ratio_and_the_target_and_each_note_once(capsys):
    results = Measured()
    results.rounds["first_token", 2048].append({"plain": 50, "kvrelay": 62, "pull": 70})
    results.note("skipped this")
    results.note("skipped this")
    print_tables(results)
    words = " ".join(capsys.readouterr().out.split())
    assert words.endswith("2,048 50.0 +12.0 +20.0 0.60 <= 0.5 x: missed skipped this")


@pytest.mark.parametrize(
    ("settings", "flag", "complaint"),
    [
        ("{}", "--json", "engine: vllm"),
        ("{engine: vllm, num_instances: 2}", "--json", "one ctx and one gen"),
        ("{engine: vllm, engine_args: ['--kv_transfer_config={}']}", "--json", "the connectors"),
        ("{engine: vllm}", "--part=all", "choose from idle, busy, turns, load"),
        ("{engine: vllm}", "--peer=nixl", "choose from pull, push, none"),
        ("{engine: vllm}", "--history=1000", "a question and an answer"),
    ],
)
def test_what_cannot_be_measured_is_refused(capsys, tmp_path, settings, flag, complaint):
    (tmp_path / "c.yaml").write_text(settings)
    with pytest.raises(SystemExit) as exit:
        main(["bench", "latency", f"--config={tmp_path / 'c.yaml'}", flag])
    assert exit.value.code == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("missing", "left", "said"), [("nixl", [], "NIXL"), ("vllm_router", ["push"], "vllm-router")]
)
def test_a_peer_that_is_not_installed_is_named_and_left_out(monkeypatch, missing, left, said):
    monkeypatch.setattr(servers, "find_spec", lambda name: name != missing)
    peers, note = installed_peers(["pull", "push"])
    assert peers == left
    assert note.startswith(f"{said} is not installed")


@pytest.mark.parametrize("file", ["vllm.yaml", "vllm-8b.yaml"])
def test_servers_differ_only_in_their_port_and_their_connector(monkeypatch, file):
    def flags(server):
        section = server.launch.config.section(server.role)
        arguments = launch.arguments(section, server.role, server.port)
        own = "--port", "--kv-transfer", "--middleware=kvrelay.integrations.vllm.api"
        return [each for each in arguments if not each.startswith(own)]

    monkeypatch.setattr(servers, "_running", nullcontext)
    monkeypatch.setattr(servers, "find_spec", lambda name: None)
    own = {"device": "cuda:0", "roles": "fixed", "context_servers": {"max_num_tokens": 77}}
    check_config(config := load_config(CONFIGS / file, own))
    with ExitStack() as held:
        lineup = Lineup(config, held)
        plain, ours, flexible, no_pulls = lineup.start(also_without_pulls=True)
        (peer,) = held.enter_context(lineup.peer("push"))

    assert flags(ours.gen) == flags(plain.gen) == flags(peer.gen) != flags(ours.ctx)
    assert flags(ours.ctx) == flags(peer.ctx)
    assert "--host=127.0.0.1" in flags(peer.ctx)
    assert [each.front.launch.config.pulls_prefixes for each in (ours, no_pulls)] == [True, False]
    assert [each.front.launch.config.roles for each in (ours, flexible)] == ["fixed", "flexible"]


def serving(route, text):
    async def answer(request):
        return web.Response(text=text())

    app = web.Application()
    app.router.add_route("*", route, answer)
    return TestServer(app)


@pytest.mark.parametrize(
    ("begun", "loaded", "computed", "complaint"),
    [
        (2, 510, 2, None),
        (2, 255, 257, "did not hand off every request"),
        (2, 0, 2, "did not hand off every request"),
        (1, 255, 1, "did not begin 2 answers"),
    ],
)
async def test_the_decoders_counters_must_show_each_hand_off(
    monkeypatch, begun, loaded, computed, complaint
):
    def page(begun, loaded, computed):
        return (
            f"vllm:time_to_first_token_seconds_count {begun}\n"
            f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {loaded}\n'
            f'vllm:prompt_tokens_by_source_total{{source="local_compute"}} {computed}\n'
        )

    monkeypatch.setattr(counters, "_PATIENCE_SECONDS", 0.1)
    pages = [page(7, 700, 70)]
    async with serving("/metrics", lambda: pages[-1]) as mock:
        url = f"http://127.0.0.1:{mock.port}"
        gen, ctx = (ServerProcess(role, role, url, url) for role in ("gen", "ctx"))
        with pytest.raises(KVRelayError, match=complaint) if complaint else nullcontext():
            async with counters.handed_off(Setup("kvrelay", gen, gen, ctx), 2):
                pages.append(page(7 + begun, 700 + loaded, 70 + computed))


async def test_the_event_that_opens_a_chat_is_not_its_first_token():
    deltas = '{"role": "assistant", "content": ""}', '{"content": "a"}', '{"content": "b"}'
    events = "".join(f'data: {{"choices": [{{"delta": {delta}}}]}}\n\n' for delta in deltas)
    async with serving("/chat", lambda: events) as mock, open_session() as session:
        sample = await stream(session, str(mock.make_url("/chat")), b"{}")
    assert (sample.tokens, sample.text) == (2, "ab")
