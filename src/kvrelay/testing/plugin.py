"""The pytest plugin: fixtures that start clusters, and their logs in the report of a failure."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from kvrelay.testing.cluster import Cluster

_STARTED = pytest.StashKey[list[Cluster]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--kvrelay-url",
        metavar="URL",
        help="run tests that use `kvrelay_cluster` against the coordinator at URL",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "kvrelay(**settings): give `kvrelay_cluster` these arguments of Cluster"
    )


@pytest.fixture
def start_kvrelay(request: pytest.FixtureRequest) -> Iterator[Callable[..., Cluster]]:
    """Call it as you would `Cluster`, for a cluster that ends with the test."""
    started = request.node.stash.setdefault(_STARTED, [])
    with ExitStack() as stack:

        def start(*args: Any, **settings: Any) -> Cluster:
            started.append(stack.enter_context(Cluster(*args, **settings)))
            return started[-1]  # type: ignore[no-any-return]

        yield start


@pytest.fixture
def kvrelay_cluster(
    request: pytest.FixtureRequest, _kvrelay_shared: dict[str, Cluster]
) -> Iterator[Cluster]:
    """A running cluster, shared by a module's tests that have equal `kvrelay` markers.

    After each test its faults are undone, and its pools must come clean.
    """
    marks = reversed(list(request.node.iter_markers("kvrelay")))
    settings = {key: value for mark in marks for key, value in mark.kwargs.items()}
    url = request.config.getoption("--kvrelay-url")
    key = repr(settings)
    # Out of the dict while in use: a cluster that cannot be reset is not shared again.
    cluster = _kvrelay_shared.pop(key, None)
    cluster = cluster or (Cluster.attach(url) if url else Cluster(**settings).start())
    request.node.stash.setdefault(_STARTED, []).append(cluster)
    yield cluster
    with ExitStack() as on_failure:
        on_failure.push(cluster)
        cluster.reset()
        on_failure.pop_all()
    _kvrelay_shared[key] = cluster


@pytest.fixture(scope="module")
def _kvrelay_shared() -> Iterator[dict[str, Cluster]]:
    clusters: dict[str, Cluster] = {}
    yield clusters
    for cluster in clusters.values():
        cluster.stop()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        arguments = getattr(item, "funcargs", {}).values()
        from_fixtures = [value for value in arguments if isinstance(value, Cluster)]
        for cluster in dict.fromkeys([*item.stash.get(_STARTED, []), *from_fixtures]):
            report.sections.append((f"kvrelay logs of {cluster.url}", cluster.logs()))
    return report
