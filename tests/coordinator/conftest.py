import pytest

from tests.coordinator.stage import Stage


@pytest.fixture
async def stage():
    async with Stage() as stage:
        yield stage
