import pytest

pytest.register_assert_rewrite("tests.system.support")


@pytest.fixture
def cluster(kvrelay_cluster):
    """The module's shared cluster, which must be clean and serving after each scenario."""
    from tests.system.support import assert_recovered

    yield kvrelay_cluster
    assert_recovered(kvrelay_cluster)
