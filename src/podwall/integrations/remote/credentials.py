"""Credentials from the environment. Each goes only to the host that the environment gives it."""

import os
import time
from base64 import b64encode
from contextlib import suppress

import httpx

from podwall.base.errors import Fatal
from podwall.integrations.remote.http import Credential, address, send
from podwall.work.calls.faults import ProviderError

_RENEW_EARLY = 60.0
_NO_TOKEN = "The workspace's sign-in gave no access token with a lifetime."
_ISSUED: dict[tuple[httpx.URL, str], tuple[float, Credential]] = {}


def workspace(needed_by: str) -> httpx.URL:
    """The Databricks workspace. A URL copied from the browser will do, and so will a bare host."""
    host = os.environ.get("DATABRICKS_HOST", "").strip()
    if not host:
        raise Fatal(f"{needed_by} needs a Databricks workspace: set DATABRICKS_HOST.")
    return address(host if "://" in host else f"https://{host}", "DATABRICKS_HOST").join("/")


async def credential_for(
    url: httpx.URL, token_env: str | None = None, otherwise: str = "name its variable in token_env="
) -> Credential:
    if token_env:
        return bearer(token_env)
    with suppress(Fatal):  # MLFLOW_TRACKING_URI is often no URL, and either may be unset
        if url.join("/") == address(os.environ.get("MLFLOW_TRACKING_URI", ""), "").join("/"):
            if os.environ.get("MLFLOW_TRACKING_USERNAME"):
                return _basic("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
            if os.environ.get("MLFLOW_TRACKING_TOKEN"):
                return bearer("MLFLOW_TRACKING_TOKEN")
    if os.environ.get("DATABRICKS_HOST", "").strip() and url.join("/") == workspace(""):
        if os.environ.get("DATABRICKS_TOKEN"):
            return bearer("DATABRICKS_TOKEN")
        if os.environ.get("DATABRICKS_CLIENT_ID"):
            return await _service_principal(url)
        return Credential(advice="Set DATABRICKS_TOKEN, or DATABRICKS_CLIENT_ID and its secret.")
    return Credential(advice=f"No token was sent: {otherwise}.")


def bearer(variable: str) -> Credential:
    token = _secret(variable)
    return Credential(f"Bearer {token}", (token,), f"Check {variable} and its grants.")


def _basic(user: str, password: str) -> Credential:
    secret = os.environ.get(password, "").strip("\r\n")
    if not secret:
        raise Fatal(f"{user} is set, but {password} is not.")
    pair = b64encode(os.fsencode(f"{os.environ[user].strip()}:{secret}")).decode()
    return Credential(f"Basic {pair}", (pair, secret), f"Check {user} and {password}.")


def _secret(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()  # a mounted secret often ends in a line feed
    if not (secret and secret.isascii() and secret.isprintable()):
        raise Fatal(f"{variable} must hold a token: one line of ASCII.")
    return secret


async def _service_principal(url: httpx.URL) -> Credential:
    issuer = url.join("/oidc/v1/token")
    client = _basic("DATABRICKS_CLIENT_ID", "DATABRICKS_CLIENT_SECRET")
    renew_at, issued = _ISSUED.get((issuer, client.header), (0.0, client))
    if time.time() < renew_at:
        return issued
    form = {"grant_type": "client_credentials", "scope": "all-apis"}
    reply = await send(
        "The workspace's sign-in", "POST", issuer, client, data=form, read_timeout=30
    )
    if 200 <= reply.status < 300 and not reply.field("access_token"):
        raise ProviderError(_NO_TOKEN)  # without the body, which may hold one in another form
    match reply.json():
        case {"access_token": str(token), "expires_in": int(lifetime) | float(lifetime)}:
            issued = Credential(f"Bearer {token}", (token,), "Check the principal's grants.")
            _ISSUED[issuer, client.header] = time.time() + lifetime - _RENEW_EARLY, issued
            return issued
    raise Fatal(_NO_TOKEN)
