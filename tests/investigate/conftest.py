import pytest

from podwall import Runtime
from tests.investigate.harness import WORLD, Harness, World


@pytest.fixture
async def harness():
    world = World()
    async with Runtime(":memory:", engine="local", resources={WORLD: world}) as runtime:
        yield Harness(runtime, world)
