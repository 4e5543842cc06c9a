"""What must hold for a pair of servers, whatever their model and layout."""

import random
import time

from kvrelay.testing import Cluster, wait_until
from tests.vllm.servers import BLOCK, TIMEOUT, computed_tokens, loaded_tokens, usage

LENGTHS = 2, BLOCK, BLOCK + 1, 100, 4 * BLOCK + 1, 333
# In float32 the tokens must be equal. In bfloat16 a decoder's kernels round otherwise than a
# prefill's, which may swap two tokens whose log probabilities are this close.
BFLOAT16_TIE = 0.25


def prompts_with_one_ending(seed):
    """Only the KV of the earlier tokens can make their answers differ."""
    rng = random.Random(seed)
    return [[*rng.choices(range(32, 127), k=length - 1), 32] for length in LENGTHS]


def is_equal(tokens, reference, tie):
    """Raises unless they are equal, or part at a tie."""
    tops = reference.body["choices"][0]["logprobs"]["top_logprobs"]
    assert len(tokens) == len(reference.tokens)
    for ours, theirs, top in zip(tokens, reference.tokens, tops, strict=True):
        if ours != theirs:
            gap = top[f"token_id:{theirs}"] - top.get(f"token_id:{ours}", float("-inf"))
            assert gap < tie, f"{tokens} is not {reference.tokens}, by {gap}"
            return False
    return True


def check_answers(cluster, seed=0):
    """One server's greedy answers, from prompts that were loaded. Returns how many are exact."""
    (gen,), prompts = cluster.gen, prompts_with_one_ending(seed)
    tie = 0 if cluster.config.generation_servers.dtype == "float32" else BFLOAT16_TIE
    scores = {"logprobs": 5, "return_tokens_as_token_ids": True, "timeout": 600}
    references = [cluster.reference(prompt, **scores) for prompt in prompts]
    assert len({tuple(reference.tokens) for reference in references}) == len(prompts)
    loaded, computed = loaded_tokens(gen), computed_tokens(gen)

    calls = [cluster.coordinator.send(prompt, timeout=600) for prompt in prompts]

    answers = [call.reply().ok().tokens for call in calls]
    exact = sum(is_equal(*pair, tie) for pair in zip(answers, references, strict=True))
    all_but_last = sum(LENGTHS) - len(prompts)
    wait_until(lambda: loaded_tokens(gen) - loaded >= all_but_last, "vLLM to count the loads")
    assert computed_tokens(gen) - computed <= len(prompts)
    return exact


def check_dropped_hand_off(cluster):
    workers = Cluster.attach(cluster.url, secret=cluster.coordinator.secret)  # one for each rank
    workers.inject("ctx.send", "drop")
    sent = time.monotonic()
    call = cluster.coordinator.send(random.choices(range(32, 127), k=200))
    wait_until(lambda: all(map(usage, cluster.workers)), "both sides to hold blocks")
    prefilled = time.monotonic()

    assert call.reply().code == "kv_transfer_timeout"

    wait_until(lambda: not any(map(usage, cluster.workers)), "vLLM to free the blocks")
    assert sent + TIMEOUT <= time.monotonic() < prefilled + 2 * TIMEOUT
    workers.clear_faults()
    workers.wait_clean()


def warm_up(gen):
    """A step that compiles kernels can outlast the leases of the requests that arrive during it."""
    for call in [gen.send(prompt, timeout=600) for prompt in prompts_with_one_ending("warm")]:
        call.reply().ok()


def check_pair(cluster):
    warm_up(cluster.gen[0])
    exact = check_answers(cluster)
    check_dropped_hand_off(cluster)
    cluster.use_style("generation_first")
    exact += check_answers(cluster, seed=1)
    cluster.wait_clean()
    print(f"{exact} of {2 * len(LENGTHS)} answers are equal to the last token")
