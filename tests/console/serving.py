"""The real command as a server, and a client that knows its routes."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote

import httpx

from tests.cli.shell import ROOT, Shell, until

MARKUP = "</pre></title>\"'><img id=planted src=x><script>document.title='planted'</script>"


class Served(httpx.Client):
    def __init__(self, shell, process, address):
        super().__init__(base_url=address, timeout=120, trust_env=False)
        self.shell, self.process, self.address = shell, process, address

    def start(self, pipeline, value, id=None):
        key = {"Idempotency-Key": id or secrets.token_hex(4)}
        reply = self.post(f"/api/pipelines/{pipeline}/runs", json=value, headers=key)
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def run(self, pipeline, value, id=None):
        """The id of a run that has ended, waits or is stuck."""
        id = self.start(pipeline, value, id)
        until(lambda: self.read(id, wait=60)["status"] not in ("running", "compensating"))
        return id

    def read(self, id, **query):
        return self.get(f"/api/runs/{quote(id, safe='')}", params=query).raise_for_status().json()

    def reaches(self, id, status):
        until(lambda: self.read(id)["status"] == status)
        return self.read(id, whole=True)

    def actor(self, id, kind):
        [event] = [one for one in self.read(id, whole=True)["events"] if one["kind"] == kind]
        return event["actor"]

    def entry(self, id):
        [entry] = self.get("/api/inbox", params={"run": id}).json()
        return entry["id"]

    def publish(self, item):
        """The event's id, once nothing more will follow from it."""
        id = self.post("/api/events/Placed", json={"item": item}).raise_for_status().json()["id"]
        until(lambda: "not yet consumed" not in self.page(f"/traces/{id}").text)
        return id

    def page(self, path, **query):
        return Page(self.get(path, params=query or None).raise_for_status().text)


class Page(HTMLParser):
    """What a page says, and its elements as dicts of their attributes."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._words = [], []
        self.feed(html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self._words.append(data)

    def values(self, attribute, tag=None):
        found = (one for one in self.elements if tag in (None, one["tag"]))
        return [one[attribute] for one in found if attribute in one]

    def node_states(self):
        """Each node's state."""
        return {e["data-node"]: e["class"].split()[-1] for e in self.elements if "data-node" in e}


def client_of(app, peer="192.0.2.1", address="http://console.test"):
    """It calls the app in this process, as if from `peer`, and opens no connection."""
    transport = httpx.ASGITransport(app, client=(peer, 1))
    return httpx.AsyncClient(transport=transport, base_url=address)


def shop_in(folder):
    shutil.copy(Path(__file__).with_name("apps.py"), folder / "app.py")
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]  # it imports the CLI's app
    return Shell(folder, PYTHONPATH=os.pathsep.join(path))


@contextmanager
def serving(shell, *arguments, env=None):
    log = shell.folder / f"server-{secrets.token_hex(4)}.log"
    with log.open("w") as errors:
        process = shell.start(*arguments, "--port", 0, "--json", env=env, stderr=errors)
    try:
        first = process.stdout.readline()
        assert first, log.read_text()
        with Served(shell, process, json.loads(first)["url"]) as served:
            yield served
    finally:
        process.terminate()
        try:
            process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            process.kill()
            raise
    assert "Traceback" not in log.read_text(), log.read_text()
