"""The first release, taken from the repository's history, and its `podwall` command."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cli.shell import ROOT, Result, Shell

COMMIT = "368b1ae"

# Runs in the release's tree, whose own WarmShell spares each command its imports.
_RUN_COMMANDS = """
import json, sys
from tests.cli.warm import WarmShell
for line in sys.stdin:
    folder, env, words = json.loads(line)
    print(json.dumps(vars(WarmShell(folder, **env)(*words, code=None))), flush=True)
"""


class Release:
    def __init__(self, tree):
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
        if archive.returncode:
            reason = f"This needs a clone with commit {COMMIT}: {archive.stderr.decode()}"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)
        self.tree = tree
        self.env = {"PYTHONPATH": str(tree / "src")}
        imported = self.evaluate("podwall", "__file__")
        assert imported.startswith(str(tree)), "today's code would stand in for the release"

    def evaluate(self, module, expression):
        """The value of an expression in one of the release's modules, by way of JSON."""
        code = f"import json, {module} as m; print(json.dumps(eval({expression!r}, vars(m))))"
        with self._python(code) as process:
            return json.load(process.stdout)

    @contextmanager
    def shell(self, folder, **env):
        with self._python(_RUN_COMMANDS) as process:
            yield _ReleasedShell(process, folder, **self.env, **env)

    def _python(self, code):
        return subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=self.tree,
            env=Shell(self.tree, **self.env).env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )


class _ReleasedShell(Shell):
    def __init__(self, process, folder, **env):
        super().__init__(folder, **env)
        self._process = process

    def __call__(self, *words, code=0):
        print(json.dumps([str(self.folder), self.env, words]), file=self._process.stdin, flush=True)
        return Result(**json.loads(self._process.stdout.readline())).checked(code)
