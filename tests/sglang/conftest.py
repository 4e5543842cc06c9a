import pytest

from tests.sglang.servers import sglang_cluster, with_plain_server

BY_CACHE = {"router": {"type": "kv_cache_aware"}}


@pytest.fixture(scope="session")
def shared():
    """Starting SGLang takes most of a minute, so tests share one pair and one plain server."""
    cluster = sglang_cluster(context_servers=BY_CACHE, generation_servers=BY_CACHE)
    with with_plain_server(cluster) as plain:
        yield cluster, plain


@pytest.fixture
def plain(shared):
    return shared[1]


@pytest.fixture
def cluster(shared):
    """Afterwards every page must be free or cached, by SGLang's own count."""
    yield shared[0]
    shared[0].reset()
