import random

import pytest


@pytest.fixture
def fresh(request):
    """Makes prompts that share no block with any other test's."""
    rng = random.Random(request.node.nodeid)
    return lambda length: rng.choices(range(256), k=length)
