import pytest

from kvrelay.testing.certificates import Authority


@pytest.fixture
def authority():
    return Authority()


@pytest.fixture
def tls(authority, tmp_path):
    return authority.issue(tmp_path / "ours")
