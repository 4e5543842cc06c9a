import pytest

from tests.deployment.network import Network
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.node import Node
from tests.kubernetes.release import Release


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    with (
        Network() as network,
        network.switch.entered(),
        ControlPlane(network.switch, tmp_path_factory.mktemp("kubernetes")) as plane,
        Node(plane.start(), network) as node,
    ):
        yield node


@pytest.fixture
def release(node):
    yield (release := Release(node))
    release.helm("uninstall", release.name, "--ignore-not-found")
    for pod in release.pods:
        print(f"the log of {pod.name} is {pod.log}")
