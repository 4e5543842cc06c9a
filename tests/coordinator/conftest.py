import gc

import pytest

from tests.coordinator.stage import Stage


@pytest.fixture
async def stage():
    async with Stage() as stage:
        yield stage
    gc.unfreeze()  # a coordinator takes its process to be its own
