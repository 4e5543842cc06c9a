"""Makes given tokens a request's own output, for which vLLM's connector interface has no call."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

from kvrelay.integrations.vllm.scheduler.states import Tracked

_GIVEN = "kvrelay_output_token_ids"  # in a request's `extra_args`, by which they reach the workers


def give_between_steps(core: Any, scheduler: Any, waiting: Callable[[], Iterable[Tracked]]) -> None:
    """The API server gets them as it would a step's outputs, and so makes their text as usual.

    Each request's go in a message of their own: a step's may number its outputs.
    """
    schedule, update = scheduler.schedule, scheduler.update_from_output

    def give() -> None:
        for tracked in waiting():
            if tracked.request.status != RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
                message = _give(scheduler, tracked)
                message.weight_version = core.get_weight_version()
                core.output_queue.put_nowait((tracked.request.client_index, message))

    def give_and_schedule(*how: Any) -> Any:
        give()  # to the requests that have arrived with theirs
        return schedule(*how)

    def update_and_give(*step: Any) -> Any:
        by_client = update(*step)
        give()  # to those whose loads have brought theirs
        return by_client

    scheduler.schedule, scheduler.update_from_output = give_and_schedule, update_and_give


def tell_older_runner() -> None:
    """The V1 model runner takes a request that is new to it to have no output yet."""
    from vllm.v1.worker.gpu_input_batch import InputBatch

    add_request = InputBatch.add_request

    def add_with_output(batch: Any, request: Any) -> Any:
        if request.sampling_params and not request.output_token_ids:
            request.output_token_ids += (request.sampling_params.extra_args or {}).get(_GIVEN, ())
        return add_request(batch, request)

    InputBatch.add_request = add_with_output


def forget_foreign_output(request: Any) -> None:
    """A client can write `extra_args` too."""
    if request.sampling_params and request.sampling_params.extra_args:
        request.sampling_params.extra_args.pop(_GIVEN, None)


def _give(scheduler: Any, tracked: Tracked) -> Any:
    request, given, tracked.given = tracked.request, tracked.given, []
    stats = request.take_prefill_stats()
    if stats and scheduler.kv_cache_manager.enable_caching:
        loaded = request.num_computed_tokens  # whose whole blocks vLLM caches in its next step
        stats.finalize(loaded - loaded % scheduler.block_size)
    request.record_event(EngineCoreEventType.SCHEDULED)
    if ending := _append(scheduler, request, given):
        scheduler.finish_requests(request.request_id, ending)
    tokens, params = list(request.output_token_ids), request.sampling_params
    params.extra_args = (params.extra_args or {}) | {_GIVEN: list(tokens)}
    output = EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=tokens,
        finish_reason=request.get_finished_reason(),
        stop_reason=request.stop_reason,
        events=request.take_events(),
        prefill_stats=stats,
        kv_transfer_params=tracked.confirmation if ending else None,
        trace_headers=request.trace_headers,
    )
    message = EngineCoreOutputs(outputs=[output])
    if params.num_logprobs is not None:
        _add_blank_logprobs(message, tokens, params.num_logprobs)
    return message


def _append(scheduler: Any, request: Any, tokens: list[int]) -> Any:
    """Returns the status in which they end the request, if they do."""
    waiting, ending = request.status, None
    for token in tokens:
        request.append_output_token_ids(token)
        if check_stop(request, scheduler.max_model_len):
            ending, request.status = request.status, waiting  # `finish_requests` skips ended ones
            break
    if not scheduler.structured_output_manager.accept_tokens(request, request.output_token_ids[:]):
        return RequestStatus.FINISHED_ERROR
    return ending


def _add_blank_logprobs(message: Any, tokens: list[int], alternatives: int) -> None:
    """Only a resumed stream has them, and its client is not sent them."""
    ids = np.array(tokens)[:, None].repeat(1 + max(0, alternatives), axis=1)
    blank = LogprobsLists(ids, np.zeros(ids.shape), np.ones(len(tokens), int), [0])
    if hasattr(message, "packed_logprobs"):  # from vLLM 0.36
        message.packed_logprobs = blank
    else:
        message.outputs[0].new_logprobs = blank
