import pytest

from podwall.testing import Sandbox


@pytest.fixture
async def sandbox():
    async with Sandbox() as sandbox:
        yield sandbox


def pytest_itemcollected(item):
    """This case of pydantic-ai's suite needs FastMCP's server, which the group `servers` has."""
    if item.nodeid.endswith("TestPodwall::test_case[MCP]"):
        item.add_marker("servers")
