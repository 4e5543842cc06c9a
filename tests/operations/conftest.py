import pytest

from kvrelay.cli import main
from kvrelay.testing import Cluster
from tests.operations.browser import CHROMIUM, Browser

KEY = "a key for operators"


@pytest.fixture(scope="package")
def _shared():
    """Two gens, of which the second can reach ctx by TCP alone."""
    cluster = Cluster(
        gen=2,
        log_format="json",
        env={"KVRELAY_API_KEY": KEY},
        context_servers={"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}},
    )
    cluster.gen[1].launch.env["UCX_TLS"] = "tcp"
    with cluster:
        for _ in cluster.gen:
            cluster.complete(range(1, 100)).ok()
        yield cluster


@pytest.fixture
def cluster(_shared):
    yield _shared
    _shared.reset()


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def kvrelay(capsys, monkeypatch):
    """Runs a command, and gives its exit code and what it printed."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("KVRELAY_API_KEY", KEY)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, "".join(capsys.readouterr())

    return run
