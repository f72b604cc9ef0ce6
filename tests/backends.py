"""A real PostgreSQL and a real Temporal, for tests and benchmarks."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.servers import Server, free_port, program


class Postgres(Server):
    """Without `fsync` its data outlives a kill of the server, but not of the machine."""

    def __init__(self, *, fsync=False):
        # PostgreSQL refuses to run as root, and its user cannot enter pytest's own folders.
        self._folder = Path(tempfile.mkdtemp(prefix="podwall-postgres-"))
        options = {"cwd": self._folder}
        if os.geteuid() == 0:
            options["user"] = "nobody"
            shutil.chown(self._folder, "nobody")
        subprocess.run(
            [program("initdb"), "-N", "-Ddata", "-Upodwall", "-Atrust", "-EUTF8", "--no-locale"],
            check=True,
            capture_output=True,
            **options,
        )
        port = free_port()
        command = [program("postgres"), "-Ddata", "-h127.0.0.1", "-p", port, "-k", "", "-N200"]
        super().__init__(
            command if fsync else [*command, "-F"],
            port=port,
            log=self._folder / "log",
            ready=self._answers,
            **options,
        )

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://podwall@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    @contextmanager
    def delayed(self, url, seconds):
        """The URL of the same database behind a proxy that adds so much to each round trip."""
        port = free_port()
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("delay.py"),
            port,
            self.port,
            seconds,
        ]
        with Server(command, port=port, log=self._folder / "delay.log"):
            yield url.replace(f":{self.port}/", f":{port}/")

    @contextmanager
    def pooled(self, url):
        """The same behind PgBouncer, which gives each transaction any of three connections."""
        port, users, settings = free_port(), self._folder / "users", self._folder / "pooler.ini"
        users.write_text('"podwall" ""\n')
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        command = [program("pgbouncer"), settings]
        with Server(command, port=port, log=self._folder / "pooler.log", **user):
            yield url.replace(f":{self.port}/", f":{port}/")

    def _answers(self):
        import psycopg

        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


class Temporal(Server):
    """With `persistent`, its workflows outlive a restart. `settings` are its dynamic ones."""

    def __init__(self, folder, *, persistent=False, settings=()):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.url = f"temporal://{self.address}/default"
        command = [program("temporal"), "server", "start-dev", "--headless", "--log-level=error"]
        command += ["--ip", "127.0.0.1", "-p", port]
        for setting in ("frontend.enableServerVersionCheck=false", *settings):
            command += ["--dynamic-config-value", setting]
        super().__init__(
            [*command, "-f", Path(folder) / "temporal.db"] if persistent else command,
            port=port,
            log=Path(folder) / "temporal.log",
            ready=self._answers,
            env={"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
        )

    @contextmanager
    def starved(self, share):
        """Let the server run for only this share of each tenth of a second."""
        process, over = self.process, threading.Event()

        def starve():
            while not over.is_set():
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.1 * (1 - share))
                process.send_signal(signal.SIGCONT)
                time.sleep(0.1 * share)

        thread = threading.Thread(target=starve)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _answers(self):
        ask = [self.command[0], "workflow", "count", "--address", self.address]
        return subprocess.run(ask, capture_output=True).returncode == 0
