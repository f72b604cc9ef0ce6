"""Reaching Temporal. TLS and API keys come from its own environment settings and profiles."""

import asyncio
import os
from datetime import timedelta
from functools import cache
from urllib.parse import unquote, urlsplit

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError, RPCStatusCode

from podwall.base.errors import InputError

_PATIENCE = timedelta(seconds=8)
_PORT = 7233
_CREDENTIALS = "TEMPORAL_API_KEY, or TEMPORAL_TLS and the other TEMPORAL_TLS_* settings"


def parse(setting: str) -> tuple[str, str]:
    """The address and the namespace."""
    try:
        url = urlsplit(setting)
        port = url.port
    except ValueError:
        url = None
    if url is not None and "@" in url.netloc:
        raise InputError(f"Temporal's URL takes no credentials. Set {_CREDENTIALS}.")
    if url is None or not url.hostname or url.query or url.fragment:
        raise InputError("Temporal's URL must be of the form temporal://host:port/namespace.")
    address = url.netloc if port else f"{url.netloc.rstrip(':')}:{_PORT}"
    return address, unquote(url.path.strip("/")) or "default"


async def connect(address: str, namespace: str, identity: str) -> Client:
    try:
        options = ClientConfig.load_client_connect_config()
        options |= {"target_host": address, "namespace": namespace}
        runtime = _runtime(os.getpid())
        async with asyncio.timeout(_PATIENCE.total_seconds()):
            client = await Client.connect(**options, identity=identity, runtime=runtime)
            await _describe_namespace(client)
    except (RPCError, RuntimeError, OSError, ValueError) as error:
        if isinstance(error, RPCError) and error.status is RPCStatusCode.NOT_FOUND:
            raise InputError(
                f"Temporal at {address} has no namespace '{namespace}'. Name another, or: "
                f"temporal operator namespace create --namespace {namespace}"
            ) from None
        raise InputError(
            f"Temporal at {address} cannot be reached: {str(error) or 'no answer':.300}. "
            f"Check the address and that the server runs. If it needs them, set {_CREDENTIALS}."
        ) from None
    return client


async def answers(client: Client) -> bool:
    try:
        await _describe_namespace(client)
    except RPCError:
        return False
    return True


async def _describe_namespace(client: Client) -> None:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    await client.workflow_service.describe_namespace(request, timeout=_PATIENCE)


@cache
def _runtime(process: int) -> Runtime:
    """One for each process, since its threads do not survive a fork."""
    # The SDK warns of every activity that outlives its workflow, which here is routine.
    logging = LoggingConfig(TelemetryFilter(core_level="ERROR", other_level="ERROR"))
    return Runtime(telemetry=TelemetryConfig(logging=logging))
