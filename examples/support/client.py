"""Sends a ticket to `podwall serve app.py`, and prints the reply as it is written.

    python client.py small.json [http://127.0.0.1:8720]

It sends PODWALL_TOKEN, if that is set.
"""

import json
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def call(address: str, body: bytes | None = None, **headers: str) -> Any:
    if token := os.environ.get("PODWALL_TOKEN"):
        headers["Authorization"] = f"Bearer {token}"
    return urlopen(Request(address, body, headers))


def events_of(run: str) -> Iterator[dict[str, Any]]:
    """A stream can end before its run does, so come back until the server says 204."""
    seq = -1
    while (stream := call(f"{run}/events?after={seq}")).status != 204:
        with stream:
            for line in stream:
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    seq = event["seq"]
                    yield event


def main(ticket: str, server: str = "http://127.0.0.1:8720") -> None:
    key = {"Idempotency-Key": uuid.uuid4().hex}  # with it, a start is safe to repeat
    with call(f"{server}/api/pipelines/desk/runs", Path(ticket).read_bytes(), **key) as started:
        run = server + started.headers["Location"]
    speaking = None
    for event in events_of(run):
        if event["kind"] == "asked":
            print(f"\n(waiting for {event['owner']})", end="", flush=True)
        elif event["kind"] == "progress":
            piece = event["data"]
            if speaking != (speaking := piece["take"]):  # each try at a reply begins a line
                print()
            print(f" [{piece['tool']}]" if "tool" in piece else piece["text"], end="", flush=True)
    with call(run) as ended:
        print(f"\n\nThe run has {json.load(ended)['status']}.")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except HTTPError as error:
        sys.exit(f"{error.code}: {error.read().decode()}")
