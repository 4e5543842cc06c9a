"""Tensor parallelism under the Runner, with real rank processes."""

import ipaddress
import queue
import signal

import psutil
import pytest

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.model import rank as rank_module
from kvrelay.builtin.model.batch import Batch, Row, TokenRequest
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.layout import BlockTable
from kvrelay.testing import wait_until
from kvrelay.testing.models import tiny_model
from tests.builtin.engine.driver import GREEDY, generate_ids, random_prompts, running, worker_config
from tests.reference import reference_tokens


class SidesWithBudget(tuple):
    """Unpickled in a rank before it sizes its pool, which gives that rank a budget of its own."""

    def __setstate__(self, state):
        rank_module.memory_budget = lambda *_: state["budget"]


def generate_with_reuse(runner, manager, prompt, count, chunk):
    allocation, tokens = manager.reserve(prompt, None), list(prompt)
    cached = position = allocation.num_cached
    while len(tokens) < len(prompt) + count:
        end = min(position + chunk, len(tokens))
        assert manager.grow(allocation, end)
        sample = TokenRequest(GREEDY, tokens, len(prompt)) if end == len(tokens) else None
        row = Row(tokens[position:end], position, allocation.tables, sample)
        tokens += [token.token_id for token in runner.run(Batch([row], manager.take_ops()))]
        manager.ops_done()
        manager.advance(allocation, tokens, position := end)
    manager.free(allocation)
    return tokens[len(prompt) :], cached


def test_no_rank_exceeds_a_budget_below_the_window_layers_floor(tmp_path, monkeypatch, caplog):
    layer_types = ["sliding_attention"] * 5 + ["full_attention"]
    shape = {"num_hidden_layers": 6, "layer_types": layer_types, "attention_bias": True}
    model = tiny_model(tmp_path, "gemma", **shape)
    budgets = [300_000, 200_000]  # 64 sequences of 5 window layers alone would take over 1.3 MB
    monkeypatch.setattr(rank_module, "memory_budget", lambda *_: budgets[0])
    cache = {"max_tokens": None, "poison_freed_blocks": True}
    settings = {"tensor_parallel_size": 2, "max_num_tokens": 16, "cache": cache}
    (sides := SidesWithBudget()).budget = budgets[1]
    with running(model, hooks={"sides": sides}, **settings) as runner:
        ours = sum(tensor.untyped_storage().nbytes() for tensor in runner.pool.tensors)
        assert 0.9 * min(budgets) < ours <= min(budgets)
        assert "keeping to the budget" in caplog.text

        config = worker_config(model, **settings).kv_cache_config
        manager = BlockManager(runner.layout, runner.pool.size, config, max_chunk=16)
        (prompt,) = random_prompts(70)
        (expected,) = reference_tokens(model, [prompt], 6)
        assert generate_with_reuse(runner, manager, prompt, 6, 16) == (expected, 0)
        again, cached = generate_with_reuse(runner, manager, prompt, 6, 16)
        assert again == expected
        assert cached >= 64
    wait_until(lambda: not ranks_alive(), "the ranks to end")


def ranks_alive():
    children = psutil.Process().children(recursive=True)
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "kvrelay.builtin.model.follower" in child.cmdline()]


def test_a_model_without_a_plan_runs_on_loopback_until_a_rank_dies(tmp_path):
    model, prompts = tiny_model(tmp_path, "gpt2"), random_prompts(1, 30)
    deaths = queue.Queue()
    hooks = {"on_rank_death": deaths.put}
    with running(model, tensor_parallel_size=2, hooks=hooks) as runner:
        assert runner.pool.tensors[0].shape[3] == runner.layout.groups[0].heads // 2
        assert generate_ids(runner, prompts, 6) == reference_tokens(model, prompts, 6)

        rank = ranks_alive()[-1]  # the first is the one that has forked it
        addresses = [connection.laddr.ip for connection in rank.net_connections()]
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)

        assert deaths.empty()
        rank.send_signal(signal.SIGKILL)
        assert str(deaths.get(timeout=30)) == "tensor-parallel rank 1 died"
        with pytest.raises(KVRelayError, match="rank 1 died"):
            runner.run(Batch([Row([1], 0, [BlockTable([0])])]))
    wait_until(lambda: not ranks_alive(), "the ranks to end")


def test_a_step_that_fails_on_rank_0_ends_the_ranks_it_has_left_behind(tmp_path, monkeypatch):
    def step(*tokens):
        return Batch(
            [Row(list(tokens), 0, [BlockTable([0])], TokenRequest(GREEDY, list(tokens), 3))]
        )

    def run_out_of_memory(*_):
        raise MemoryError

    deaths = queue.Queue()
    hooks = {"on_rank_death": deaths.put}
    with running(tiny_model(tmp_path), tensor_parallel_size=2, hooks=hooks) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(rank_module.ModelRank, "step", run_out_of_memory)
            with pytest.raises(MemoryError):
                runner.run(step(1, 2, 3))
        # Rank 1 would add its half of that prompt to rank 0's half of this one.
        with pytest.raises((KVRelayError, RuntimeError)):
            runner.run(step(4, 5, 6))
        assert str(deaths.get(timeout=30)) == "tensor-parallel rank 1 died"
    wait_until(lambda: not ranks_alive(), "the ranks to end")


def test_heads_that_do_not_divide_are_refused_and_leave_no_rank(tmp_path):
    refusal = pytest.raises(ConfigError, match="4 attention heads cannot be divided over 3 ranks")
    with refusal, running(tiny_model(tmp_path), tensor_parallel_size=3):
        pass
    wait_until(lambda: not ranks_alive(), "the ranks to end")
