"""Each model and layout: one server's answers, and a dropped hand-off that is freed on time."""

import pytest

from kvrelay.testing import default_model
from tests.vllm.checks import check_pair
from tests.vllm.layouts import FIVE_WINDOWS_TO_ONE, LAYOUTS, WINDOW
from tests.vllm.servers import DEVICE, fresh_prompt, pair

pytestmark = pytest.mark.usefixtures("shared_card")


@pytest.mark.parametrize("name", [n for n, layout in LAYOUTS.items() if DEVICE in layout.devices])
def test_layout(name):
    layout = LAYOUTS[name]
    model = str(default_model(**{"head_dim": 64} | layout.model))
    ctx, gen = ({**layout.both, **own} for own in (layout.ctx, layout.gen))
    for own in ctx, gen:
        own["engine_args"] = [flag.replace("{model}", model) for flag in own.get("engine_args", ())]

    with pair(ctx, gen, model=model) as cluster:
        check_pair(cluster)
        if layout.model is FIVE_WINDOWS_TO_ONE:
            check_that_only_windows_move(cluster)


def check_that_only_windows_move(cluster):
    itemsize = 4 if DEVICE == "cpu" else 2
    whole = 8 * WINDOW * 6 * 2 * 2 * 64 * itemsize  # tokens, layers, K and V, heads, their size

    reply = cluster.complete(fresh_prompt(8 * WINDOW), return_timings=True).ok()

    share = reply.body["choices"][0]["timings"]["transfer_bytes"] / whole
    print(f"{share:.1%} of the prompt's KV moved")
    assert 1 / 6 < share <= 0.35
