"""What a user can see of a cluster's caches."""

from kvrelay.testing import wait_until


def cached_tokens(reply):
    return reply.ok().body["usage"]["prompt_tokens_details"]["cached_tokens"]


def prefilled(workers):
    return [worker.stats()["tokens"]["prefilled"] for worker in workers]


def pulled(cluster):
    return sum(gen.stats()["transfers"]["bytes"] for gen in cluster.gen)


def wait_for_true_index(cluster):
    """Until the coordinator counts as many blocks at each worker as the worker has cached."""

    def is_true():
        indexed = [None if m["degraded"] else m["indexed_blocks"] for m in cluster.members()]
        return indexed == [worker.stats()["blocks"]["cached"] for worker in cluster.workers]

    cluster.wait_clean()
    wait_until(is_true, "the index to match the workers")


def loan_from(worker, prompt, salt=None):
    return worker.post("/loans", {"tokens": prompt, "cache_salt": salt}).ok().body["loan"]


def prefill_with(ctx, prompt, loan, **fields):
    leg = {"request_type": "context_only", "loan": loan}
    reply = ctx.complete(prompt, disaggregated_params=leg, return_timings=True, **fields).ok()
    ctx.delete(f"/transfers/{reply.ticket['transfer_id']}")
    return reply.tokens, reply.body["choices"][0]["timings"]
