import pytest

from kvrelay.testing import Cluster
from tests.builtin.worker.scripted import scripted_model


@pytest.fixture(scope="session")
def smollm():
    """A real model, whose format for tool calls is unknown."""
    model, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", {"max_tokens": 4096}
    with Cluster(model=model, kv_cache_config=cache) as cluster:
        yield cluster
        cluster.wait_clean()


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A tiny model that reasons and calls a tool by itself."""
    with Cluster(model=scripted_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster
        cluster.wait_clean()
