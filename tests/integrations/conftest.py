import pytest

from tests.integrations.engines import Engine


@pytest.fixture
def start():
    engines = []

    def start(*roles, **settings):
        engines.append(Engine(*roles, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.shutdown()
