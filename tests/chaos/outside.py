"""The world outside the ledger: a database of calls, effects and spent tokens.

Stages write to it directly, so the audit has a record that does not depend on podwall.
"""

import json
import sqlite3
import threading

from podwall import Resource

OUTSIDE = Resource["Outside"]("outside")

SCHEMA = """
PRAGMA journal_mode=WAL;
CREATE TABLE starts (run PRIMARY KEY);
CREATE TABLE calls (id INTEGER PRIMARY KEY, run, step, work, inputs);
CREATE TABLE effects (key UNIQUE, run, step, work, call, undone DEFAULT 0);
CREATE INDEX effects_by_step ON effects (run, step);
CREATE TABLE tokens (run, work, tokens);
CREATE TABLE requests (id INTEGER PRIMARY KEY, run, step);
CREATE TABLE tools (passed, run, tool, given, amount);
CREATE TABLE crowds (runs);
CREATE TABLE erasures (run PRIMARY KEY, done);
"""


class Outside:
    """`work` names a piece of work by its stage and inputs, and so without podwall's keys."""

    def __init__(self, path):
        # Processes are killed here and machines are not, so it needs no fsync.
        self._database = sqlite3.connect(path, 60, isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA synchronous=OFF")
        self._lock = threading.Lock()

    def create(self):
        self._database.executescript(SCHEMA)

    def close(self):
        self._database.close()

    def sql(self, statement, *values):
        with self._lock:
            return self._database.execute(statement, values).fetchall()

    def acknowledge(self, run):
        self.sql("INSERT OR IGNORE INTO starts VALUES (?)", run)

    def call(self, run, step, work, inputs):
        """A number that no other call has, and that is above every earlier call's."""
        row = (run, step, work, json.dumps(inputs))
        return self.sql("INSERT INTO calls VALUES (NULL, ?, ?, ?, ?) RETURNING id", *row)[0][0]

    def apply(self, key, run, step, work, call):
        """A key that has been seen changes nothing. Without a key, every call takes effect."""
        row = (key, run, step, work, call)
        self.sql("INSERT OR IGNORE INTO effects VALUES (?, ?, ?, ?, ?, 0)", *row)

    def undo(self, key):
        self.sql("UPDATE effects SET undone = 1 WHERE key = ?", key)

    def spend(self, run, work, tokens):
        self.sql("INSERT INTO tokens VALUES (?, ?, ?)", run, work, tokens)

    def request(self, run, step):
        return self.sql("INSERT INTO requests VALUES (NULL, ?, ?) RETURNING id", run, step)[0][0]

    def tool(self, passed, run, tool, given, amount):
        """A tool call has passed its "check" or its "approval", or has been "made"."""
        row = (passed, run, tool, f"{given['call']} {given['item']}", amount)
        self.sql("INSERT INTO tools VALUES (?, ?, ?, ?, ?)", *row)
