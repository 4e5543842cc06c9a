"""The lease protocol's rules, each as a race that is played out event by event."""

import msgspec
import pytest
import torch

from kvrelay.core.faults import FaultRule, Faults
from kvrelay.transfer import (
    BlockTable,
    TransceiverConfig,
    TransferCancelled,
    TransferError,
    TransferTimeout,
)
from kvrelay.transfer.protocol import commands, messages
from tests.transfer.pools import Memory
from tests.transfer.simulation import LINKS, Kernels, World

T = 1.0
CONFIG = TransceiverConfig(kv_transfer_timeout_ms=1000, max_lease_ms=5000)
SOURCE, TARGET = BlockTable([3, 9, 4]), BlockTable([7, 1, 2])


class Pair:
    def __init__(self, gen_config=CONFIG, gen_memory=None, **gen_settings):
        self.world, self.faults, self.freed = World(), Faults(), []
        self.source, self.target = Memory(), gen_memory or Memory()
        self.ctx = self.world.sender(*self.source.pools, config=CONFIG, faults=self.faults)
        self.gen = self.world.receiver(
            *self.target.pools, config=gen_config, faults=self.faults, **gen_settings
        )
        self.kv = self.source.kv(10)
        self.source.write(SOURCE, self.kv)

    def offer(self, tables=(SOURCE,), **options):
        return self.ctx.side.offer(
            tables, 10, b"digest", lambda: self.freed.append("ctx"), b"token", **options
        )

    def pull(self, lease, table=TARGET, digest=b"digest", claim=None):
        claim = claim or self.gen.side.claim(lease.ticket)
        claim.pull([table], num_tokens=10, digest=digest, free=lambda: self.freed.append("gen"))
        return claim

    def connected(self, lease, gen=None):
        claim = (gen or self.gen).side.claim(lease.ticket)
        self.world.run()
        return claim

    def another_gen(self, link):
        return self.world.receiver(*Memory().pools, config=CONFIG, link=link)

    def assert_clean_and_serving(self):
        self.faults.rules.clear()
        self.ctx.frozen = self.gen.frozen = False
        self.world.run_for(T)
        assert not self.ctx.side.transfers()
        assert not self.gen.side.transfers()
        assert self.ctx.side.stats.in_flight == self.gen.side.stats.in_flight == 0
        self.source.write(SOURCE, self.kv)
        claim = self.pull(self.offer(), BlockTable([20, 21, 22]))
        self.world.run()
        assert claim.promise.result().payload == b"token"
        assert self.target.holds(BlockTable([20, 21, 22]), self.kv)


@pytest.fixture(params=LINKS)
def pair(request):
    pair = Pair(link=request.param)
    yield pair
    pair.assert_clean_and_serving()


def failure(transfer):
    return type(transfer.promise.exception())


def test_a_receipt_frees_the_sender_and_hands_the_receiver_its_blocks(pair):
    lease = pair.offer()
    claim = pair.pull(lease)
    pair.world.run()
    assert claim.promise.result().nbytes == lease.promise.result().nbytes == 3 * 1024
    assert pair.target.holds(TARGET, pair.kv)
    assert pair.target.written_blocks() == {7, 1, 2}
    assert pair.freed == ["ctx"]


def test_a_lease_that_nobody_collects_ends_at_the_timeout(pair):
    lease = pair.offer()
    pair.world.advance(T - 0.01)
    assert not pair.freed
    pair.world.advance(0.02)
    assert (failure(lease), pair.freed) == (TransferTimeout, ["ctx"])
    late = pair.pull(lease)
    pair.world.run()
    assert failure(late) is TransferTimeout


def test_a_free_that_raises_does_not_keep_other_transfers_from_ending(caplog):
    pair = Pair()
    broken = {"num_tokens": 10, "digest": b"digest", "free": lambda: 1 / 0}
    lease = pair.ctx.side.offer([SOURCE], **broken)
    pair.gen.side.claim(lease.ticket).pull([BlockTable([20, 21, 22])], **broken)
    pair.pull(pair.offer())
    pair.ctx.side.close()
    pair.gen.side.close()
    assert pair.freed == ["ctx", "gen"]
    assert caplog.text.count("`free` raised") == 2


def test_a_queued_claim_keeps_its_lease_alive_up_to_the_cap(pair):
    lease = pair.offer()
    claim = pair.gen.side.claim(lease.ticket)
    pair.world.run_for(4.9 * T)
    assert not lease.promise.done()
    assert not claim.promise.done()
    pair.world.run_for(0.2 * T)
    assert failure(lease) is failure(claim) is TransferTimeout
    assert "max_lease_ms" in str(claim.promise.exception())


def test_renewals_follow_the_shorter_of_the_two_timeouts():
    pair = Pair(gen_config=TransceiverConfig(kv_transfer_timeout_ms=60_000))
    lease = pair.offer()
    claim = pair.gen.side.claim(lease.ticket)
    pair.world.run_for(3 * T)
    pair.pull(lease, claim=claim)
    pair.world.run()
    assert claim.promise.result()


@pytest.mark.parametrize("link", LINKS)
def test_a_late_read_of_reused_blocks_is_never_committed(link):
    pair = Pair(gen_config=TransceiverConfig(kv_transfer_timeout_ms=1900), link=link)
    claim = pair.pull(pair.offer())
    pair.world.run(skip=["land"])
    pair.gen.frozen = True
    pair.world.run_for(1.2 * T)
    assert pair.freed == ["ctx"]
    pair.source.write(SOURCE, pair.source.kv(10, seed=1))
    pair.offer()  # the next lease gets the same place in the table
    pair.gen.frozen = False
    pair.world.run(skip=["Refuse", "Ping"])
    assert pair.target.holds(TARGET, pair.source.kv(10, seed=1))
    assert not claim.promise.done()
    pair.world.run()
    assert failure(claim) is TransferTimeout
    pair.assert_clean_and_serving()


def test_a_read_that_lands_while_the_sender_frees_its_blocks_is_never_committed(pair):
    """The receiver is another process, so it can run in the middle of the sender's `free`."""

    def free():
        pair.source.write(SOURCE, pair.source.kv(10, seed=1))
        pair.world.run(skip=["Refuse", "Done"])

    lease = pair.ctx.side.offer([SOURCE], 10, b"digest", free)
    claim = pair.pull(lease)
    pair.world.run(skip=["land"])
    lease.release()
    pair.world.run()
    assert pair.target.holds(TARGET, pair.source.kv(10, seed=1))
    assert failure(claim) is TransferError


@pytest.mark.parametrize("link", ["one host", "rdma"])
def test_a_pull_waits_for_no_message(link):
    pair = Pair(link=link)
    lease = pair.offer()
    claim = pair.connected(lease)
    pair.ctx.frozen = True
    pair.pull(lease, claim=claim)
    pair.world.run()
    assert claim.promise.result().payload == b"token"
    assert pair.target.holds(TARGET, pair.kv)
    pair.ctx.frozen = False
    pair.world.run()
    assert lease.promise.result() == claim.promise.result()


def test_blocks_under_an_open_read_stay_held_until_it_has_ended(pair):
    waiting = pair.offer()
    queued = pair.gen.side.claim(waiting.ticket)
    claim = pair.pull(pair.offer())
    pair.world.run_for(1.1 * T, skip=["land", "interrupt"])
    assert failure(claim) is TransferTimeout
    assert "gen" not in pair.freed
    assert pair.gen.side.stuck == 0
    with pytest.raises(ValueError, match="being filled by another pull"):
        pair.pull(waiting, claim=queued)
    pair.world.run_for(T, skip=["land", "interrupt"])
    assert pair.gen.side.stuck == 3
    pair.world.run()
    assert "gen" in pair.freed
    assert pair.gen.side.stuck == 0
    pair.pull(waiting, claim=queued)
    pair.world.run()
    assert queued.promise.result(), "the link goes on"


def test_a_slow_read_that_makes_progress_outlasts_both_timeouts(pair):
    claim = pair.pull(pair.offer())
    for _ in range(4):
        pair.world.run_for(0.8 * T, skip=["land"])
        pair.gen.ranks[0].reports.append(commands.Moving(claim.job))
    pair.world.run()
    assert claim.promise.result()


def test_a_link_whose_probe_is_slow_but_moves_outlasts_the_timeout(pair):
    claim = pair.pull(pair.offer())
    for _ in range(4):
        pair.world.run_for(0.8 * T, skip=["open"])
        pair.gen.ranks[0].reports.append(commands.Opening(claim.link.number))
    pair.world.run()
    assert claim.promise.result()


@pytest.mark.parametrize("moment", ["Hello", "open", "start", "land"])
@pytest.mark.parametrize("side", ["ctx", "gen"])
def test_a_release_at_any_moment_ends_both_sides_at_once(pair, side, moment):
    lease = pair.offer()
    claim = pair.pull(lease)
    pair.world.run(until=moment)
    (lease if side == "ctx" else claim).release()
    pair.world.run()
    assert sorted(pair.freed) == ["ctx", "gen"]
    assert failure(lease if side == "ctx" else claim) is TransferCancelled
    assert not pair.ctx.side.transfers()
    assert len(pair.gen.ranks[0].links) == 1


def test_each_transfer_waits_for_its_own_kernels(pair):
    slow, quick, writing = Kernels(), Kernels(), Kernels()
    first = pair.pull(pair.offer(event=slow))
    second = pair.pull(pair.offer(event=quick), BlockTable([11, 12, 13]))
    third = pair.gen.side.claim(pair.offer().ticket)
    third.pull([BlockTable([4, 5, 6])], num_tokens=10, digest=b"digest", free=list, event=writing)
    quick.done = True
    pair.world.run()
    assert pair.target.written_blocks() == {11, 12, 13}
    assert [claim.promise.done() for claim in (first, second, third)] == [False, True, False]
    slow.done = writing.done = True
    pair.world.run()
    assert first.promise.result()
    assert third.promise.result()


def test_a_release_holds_even_before_the_offer(pair):
    pair.ctx.side.release("early")
    with pytest.raises(TransferCancelled):
        pair.offer(transfer_id="early")
    assert not pair.freed


def test_cancelling_a_promise_releases_its_transfer(pair):
    claim = pair.pull(pair.offer())
    pair.world.run(skip=["land"])
    claim.promise.cancel()
    while events := pair.world.events():
        events[0][1]()  # the read ends before the promise's callbacks have run
    assert sorted(pair.freed) == ["ctx", "gen"]


def test_a_ticket_works_once(pair):
    lease = pair.offer()
    first, second = pair.pull(lease), pair.pull(lease, BlockTable([11, 12, 13]))
    pair.world.run()
    third = pair.pull(lease, BlockTable([11, 12, 13]))
    pair.world.run()
    assert first.promise.result()
    assert all("has been used" in str(claim.promise.exception()) for claim in (second, third))
    assert pair.target.written_blocks() == {7, 1, 2}


@pytest.mark.parametrize("link", LINKS)
def test_a_ticket_works_once_among_receivers_whose_sender_is_not_looking(pair, link):
    lease = pair.offer()
    claims = [pair.connected(lease), pair.connected(lease, pair.another_gen(link))]
    pair.ctx.frozen = True
    for claim in claims:
        pair.pull(lease, claim=claim)
    pair.world.run()
    pair.ctx.frozen = False
    pair.world.run()
    assert {failure(claim) for claim in claims} == {type(None), TransferError}


@pytest.mark.parametrize("link", LINKS)
def test_the_first_pull_wins_over_an_earlier_claim(pair, link):
    lease = pair.offer()
    queued = pair.connected(lease, pair.another_gen(link))
    claim = pair.pull(lease)
    pair.world.run()
    assert claim.promise.result()
    assert "has been used" in str(queued.promise.exception())


def test_the_answers_to_an_earlier_claim_cannot_complete_a_later_one(pair):
    lease = pair.offer()
    first = pair.pull(lease)
    pair.world.run(until="land")
    first.release()
    second = pair.pull(lease, BlockTable([11, 12, 13]), digest=b"another prompt")
    pair.world.run()
    assert failure(second) is TransferError


def test_a_ticket_for_another_prompt_is_refused_and_spoils_nothing(pair):
    lease = pair.offer()
    wrong = pair.pull(lease, digest=b"other", claim=pair.connected(lease))
    pair.world.run()
    assert "another prompt" in str(wrong.promise.exception())
    right = pair.pull(lease)
    pair.world.run()
    assert right.promise.result()


@pytest.mark.parametrize("change", [{"transfer_id": "made-up"}, {"epoch": "an-earlier-life"}])
def test_an_altered_ticket_is_refused(pair, change):
    claim = pair.gen.side.claim(msgspec.structs.replace(pair.offer().ticket, **change))
    pair.world.run()
    assert failure(claim) is TransferError
    assert pair.gen.side.stats.failed == 1


def test_with_a_secret_an_unsigned_address_is_never_dialled():
    world = World()
    ctx = world.sender(*Memory().pools, config=CONFIG, secret="s")
    gen = world.receiver(*Memory().pools, config=CONFIG, secret="s")
    ticket = ctx.side.offer([SOURCE], 10, b"", lambda: None).ticket
    with pytest.raises(TransferError, match="signature"):
        gen.side.claim(msgspec.structs.replace(ticket, port=9))
    assert "connect" not in dict(world.events())

    stranger = world.receiver(*Memory().pools, config=CONFIG)
    claim = stranger.side.claim(ticket.signed(None))
    world.run()
    assert "cluster secret" in str(claim.promise.exception())
    assert ticket.transfer_id in ctx.side.leases


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gen_memory": Memory(dim=16)}, "head_dim differs: 8 and 16"),
        ({"gen_memory": Memory(windows=(8,))}, "windows differs: [None] and [8]"),
        ({"model": "other"}, "model differs: '' and 'other'"),
        (
            {
                "gen_memory": Memory(tokens=8192, blocks=1),
                "gen_config": TransceiverConfig(staging_mib=1),
            },
            "raise staging_mib",
        ),
    ],
)
def test_peers_that_cannot_be_converted_are_refused_by_field(settings, cause):
    pair = Pair(**settings)
    claim = pair.gen.side.claim(pair.offer().ticket)
    pair.world.run()
    assert cause in str(claim.promise.exception())


def test_a_frozen_sender_fails_connecting_and_pulling_on_time(pair):
    pair.ctx.frozen = True
    connecting = pair.gen.side.claim(pair.offer().ticket)
    pair.world.run_for(1.05 * T)
    assert failure(connecting) is TransferTimeout
    pair.assert_clean_and_serving()

    pair.ctx.frozen = True
    pulling = pair.pull(pair.offer(None))
    pair.world.run_for(1.05 * T)
    assert (failure(pulling), pair.freed[-1]) == (TransferTimeout, "gen")
    pair.world.run_for(1.05 * T)
    assert not pair.gen.side.links


def test_a_receiver_that_cannot_reach_the_sender_says_why_and_frees_it(pair):
    claim = pair.gen.side.claim(pair.offer().ticket)
    pair.world.run(skip=["open"])
    pair.gen.ranks[0].reports.append(commands.Unreachable(claim.link.number, "no route"))
    pair.world.run(skip=["open"])
    assert "no route" in str(claim.promise.exception())
    assert pair.freed == ["ctx"]


def test_a_connection_that_arrives_during_shutdown_is_closed():
    pair = Pair()
    claim = pair.gen.side.claim(pair.offer().ticket)
    pair.ctx.side.close()
    pair.world.run()
    assert failure(claim) is TransferError
    assert not pair.ctx.side.links


def test_a_dead_receiver_frees_its_leases_at_once():
    pair = Pair()
    pair.gen.side.claim(pair.offer().ticket)
    pair.world.run()
    pair.gen.crash()
    pair.world.run()
    assert pair.freed == ["ctx"]


def test_chunks_go_during_prefill_and_progress_keeps_the_receiver_waiting(pair):
    lease = pair.offer(None)
    claim = pair.pull(lease)
    for ready, sent in [(0, set()), (3, set()), (6, {7}), (9, {7, 1})]:
        lease.advance([SOURCE], ready)
        pair.world.run_for(0.9 * T)
        assert pair.target.written_blocks() == sent
    lease.finish([SOURCE], b"first token")
    pair.world.run()
    assert claim.promise.result().payload == b"first token"
    assert pair.target.holds(TARGET, pair.kv)


def test_a_stalled_prefill_ends_at_the_receivers_timeout(pair):
    lease = pair.offer(None)
    claim = pair.pull(lease)
    pair.world.run_for(1.05 * T)
    assert failure(lease) is failure(claim) is TransferTimeout


def test_tokens_that_the_sender_has_dropped_are_refused(pair):
    claim = pair.pull(pair.offer([BlockTable([9, 4], start=4)]))
    pair.world.run()
    assert "holds tokens from 4 on" in str(claim.promise.exception())


def test_a_receiver_that_has_everything_gets_only_the_payload(pair):
    claim = pair.pull(pair.offer(), BlockTable([], start=10))
    pair.world.run()
    assert (claim.promise.result().nbytes, claim.promise.result().payload) == (0, b"token")


@pytest.mark.parametrize(
    ("point", "written"),
    [("gen.pull", set()), ("ctx.send", set()), ("ctx.chunk", {7}), ("ctx.commit", {7, 1, 2})],
)
@pytest.mark.parametrize("action", ["drop", "delay", "error"])
def test_fault_points(pair, point, written, action):
    pair.faults.add(FaultRule(point, action, ms=500))
    lease = pair.offer()
    claim = pair.pull(lease)
    pair.world.run_for(0.4 * T)
    assert pair.target.written_blocks() == written
    assert lease.promise.done() == claim.promise.done() == (action == "error")
    pair.world.run_for(0.7 * T)
    expected = {"drop": TransferTimeout, "delay": type(None), "error": TransferError}[action]
    assert failure(claim) is expected
    assert lease.promise.done()


@pytest.mark.parametrize("point", ["gen.pull", "ctx.send", "ctx.chunk", "ctx.commit"])
def test_after_a_drop_the_peer_hears_nothing_of_the_transfer(pair, point):
    pair.faults.add(FaultRule(point, "drop"))
    lease = pair.offer()
    claim = pair.pull(lease)
    pair.world.run()
    silent, peer = (claim, lease) if point == "gen.pull" else (lease, claim)
    silent.release()
    pair.world.run_for(0.9 * T)
    assert not peer.promise.done()
    pair.world.run_for(0.2 * T)
    assert failure(peer) is TransferTimeout


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("start", "first"), [(0, {7}), (4, {1}), (8, {2}), (10, set())])
def test_each_point_fires_once_whatever_the_receiver_has_cached(pair, streamed, start, first):
    points = "ctx.send", "ctx.chunk", "ctx.commit"
    pair.faults.add(*(FaultRule(point, "delay", ms=200) for point in points))
    lease = pair.offer(None if streamed else [SOURCE])
    claim = pair.pull(lease, BlockTable(TARGET.blocks[start // 4 :], start))
    for ready in 4, 8:
        pair.world.run()
        lease.advance([SOURCE], ready)
    lease.finish([SOURCE], b"token")
    pair.world.run_for(0.3 * T)
    assert pair.target.written_blocks() == first
    pair.world.run_for(0.4 * T)
    assert claim.promise.result().payload == b"token"
    assert [rule.fired for rule in pair.faults.rules] == [1, 1, 1]
    assert not pair.ctx.side.links[0].wire.diversions


@pytest.mark.parametrize("point", ["ctx.send", "ctx.chunk", "ctx.commit"])
def test_a_ticket_works_once_though_its_grant_is_held_back(pair, point):
    pair.faults.add(FaultRule(point, "delay", ms=200, count=1))
    lease = pair.offer()
    claims = [pair.connected(lease), pair.connected(lease, pair.another_gen("rdma"))]
    for claim in reversed(claims):
        pair.pull(lease, claim=claim)
        pair.world.run()
    pair.world.run_for(0.3 * T)
    assert {failure(claim) for claim in claims} == {type(None), TransferError}


@pytest.mark.parametrize(
    "forged",
    [
        {"tables": []},
        {"tables": [(bytes(8), 0)]},
        {"ready_tokens": 8, "tables": [(bytes(8), 0)]},
    ],
)
def test_a_sender_that_breaks_the_protocol_loses_its_link(pair, forged):
    lease = pair.offer(None)
    claim = pair.pull(lease)
    pair.world.run()
    sound = messages.Grant(claim.job, lease.word, b"digest", 10, 10, [(bytes(12), 0)], b"")
    pair.ctx.side.links[0].wire.send(msgspec.structs.replace(sound, **forged))
    pair.world.run()
    assert failure(claim) is TransferError
    assert not pair.target.written_blocks()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (BlockTable([1, 2]), "need 3 blocks"),
        (BlockTable([1, 2, 32]), "outside the pool"),
        (BlockTable([1, -1, 2]), "outside the pool"),
        (BlockTable([1, 2, 2**32 + 3]), "outside the pool"),
        (BlockTable([1, 2, 2**70]), "list of integers"),
        (BlockTable([1, 2.5, 3]), "list of integers"),
        (BlockTable([True, False, True]), "list of integers"),
        (BlockTable([[1], [2], [3]]), "list of integers"),
        (BlockTable("123"), "list of integers"),
    ],
)
def test_a_bad_table_is_refused_and_stays_the_callers(pair, table, cause):
    with pytest.raises(ValueError, match=cause):
        pair.offer([table])
    claim = pair.connected(lease := pair.offer())
    with pytest.raises(ValueError, match=cause):
        pair.pull(lease, table, claim=claim)
    assert not pair.freed
    claim.release()


async def free_later():
    pass


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"digest": "text"}, "digest must be bytes, not str"),
        ({"free": free_later}, "never awaited"),
        ({"free": None}, "plain function"),
        ({"num_tokens": 9.5}, "integer"),
        ({"tables": [BlockTable([7, 1, 2], 0.5)]}, "integer"),
        ({"event": "now"}, "torch.cuda.Event"),
    ],
)
def test_an_argument_of_the_wrong_type_raises_and_costs_nothing(mistake, cause):
    pair = Pair()
    arguments = {"tables": [TARGET], "num_tokens": 10, "digest": b"digest", "free": pytest.fail}
    with pytest.raises(TypeError, match=cause):
        pair.ctx.side.offer(**arguments | mistake)
    claim = pair.connected(lease := pair.offer())
    with pytest.raises(TypeError, match=cause):
        claim.pull(**arguments | mistake)
    pair.pull(lease, claim=claim)
    pair.world.run()
    assert claim.promise.result()
    pair.assert_clean_and_serving()


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [([5, 5, 6], "names a block twice"), ([5, 6, 1], "block 1 is being filled")],
)
def test_no_block_is_filled_twice(pair, blocks, cause):
    first, lease = pair.pull(pair.offer()), pair.offer()
    second = pair.gen.side.claim(lease.ticket)
    for _ in range(2):
        with pytest.raises(ValueError, match=cause):
            pair.pull(lease, BlockTable(blocks), claim=second)
    pair.pull(lease, BlockTable([5, 6, 8]), claim=second)
    pair.world.run()
    assert first.promise.result()
    assert second.promise.result()


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda t: t.resize_(2 * t.numel())])
def test_a_pool_whose_tensor_has_moved_is_refused(move):
    pair = Pair()
    lease = pair.offer()
    landed, later = pair.pull(pair.offer()), pair.gen.side.claim(lease.ticket)
    pair.world.run(until="land")
    dict(pair.world.events())["land"]()
    move(pair.target.tensors[0][0])
    pair.world.run()
    assert "has moved" in str(landed.promise.exception())
    with pytest.raises(ValueError, match="has moved"):
        pair.pull(lease, claim=later)
    move(pair.source.tensors[0][0])
    with pytest.raises(ValueError, match="has moved"):
        pair.offer()


def test_a_refused_advance_lets_nothing_go(pair):
    lease = pair.offer(None)
    lease.advance([BlockTable([3])], 4)
    with pytest.raises(ValueError, match="need 2 blocks"):
        lease.advance([BlockTable([3])], 8)
    claim = pair.pull(lease)
    pair.world.run()
    assert pair.target.written_blocks() == {7}
    lease.finish([SOURCE])
    pair.world.run()
    assert claim.promise.result()
    assert pair.target.holds(TARGET, pair.kv)


def test_a_pull_of_no_tokens_is_refused_and_costs_no_link(pair):
    lease = pair.offer()
    claim = pair.gen.side.claim(lease.ticket)
    with pytest.raises(ValueError, match="at least one token"):
        claim.pull([TARGET], num_tokens=0, digest=b"digest", free=pytest.fail)
    pair.pull(lease, claim=claim)
    pair.world.run()
    assert claim.promise.result()
