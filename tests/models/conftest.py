import pytest

from tests.conformance.site import Site
from tests.models.cloud import Cloud
from tests.models.llama import Llama
from tests.models.provider import Provider


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, tmp_path / "ledger.db", "local")
    yield site
    site.close()


@pytest.fixture
async def runtime(site):
    async with site.runtime() as runtime:
        yield runtime


@pytest.fixture
def provide():
    """Starts a provider with the given replies."""
    started = []

    def provide(*replies):
        started.append(Provider(*replies))
        return started[-1]

    yield provide
    for provider in started:
        provider.close()


@pytest.fixture
def serve(site):
    """Starts a `Cloud` with the given answers, on the site's clock."""
    started = []

    def serve(*answers, **options):
        started.append(Cloud(*answers, now=site.clock.now, **options))
        return started[-1]

    yield serve
    for cloud in started:
        cloud.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with Llama(tmp_path_factory.mktemp("llama")) as server:
        yield server
