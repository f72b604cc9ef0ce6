"""One ticket's bad day: its worker is killed, a refund is approved, the run fails, and is undone.

    python demo.py [FOLDER]

It types the commands in a new folder inside FOLDER, by default .podwall. After each it counts the
refunds and the model requests, from the shop's and the model's own files, not from the ledger.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from shop import Shop

RUN = "run app.py:desk large.json --id t2"
PODWALL = [sys.executable, "-m", "podwall"]
# Your own ledger, model and mail server stay out of it.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("PODWALL_", "SUPPORT_"))}
ENVIRONMENT["SUPPORT_REQUEST_LOG"] = "requests.log"


def quietly(*arguments: str) -> str:
    return subprocess.check_output([*PODWALL, *arguments], env=ENVIRONMENT, text=True)


def podwall(line: str, *, code: int = 0, down: str = "") -> None:
    print(f"$ {f'SUPPORT_DOWN={down} ' if down else ''}podwall {line}", flush=True)
    done = subprocess.run([*PODWALL, *shlex.split(line)], env=ENVIRONMENT | {"SUPPORT_DOWN": down})
    if done.returncode != code:
        sys.exit(f"The command exited with {done.returncode}, and not with {code}.")


def heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}")


def count() -> None:
    with closing(Shop("shop.db")) as shop:
        refunds = [
            f"{order} {euros} euros{' (taken back)' if taken_back else ''}"
            for order, euros, taken_back in shop.refunds()
        ]
    requests = len(Path("requests.log").read_text().splitlines())
    print(f"=> Refunds: {', '.join(refunds)}. Model requests: {requests}.")


def main(parent: str = ".podwall") -> None:
    Path(parent).mkdir(parents=True, exist_ok=True)
    os.chdir(tempfile.mkdtemp(prefix="demo.", dir=parent))
    quietly("new", "support", ".")
    print("The ticket:", json.loads(Path("large.json").read_text())["text"])

    heading("1. Killed: kill -9, just after the shop has paid the small refund")
    podwall(RUN, down="worker", code=-signal.SIGKILL)
    count()

    heading("2. Resumed: nothing is paid twice, and the large refund waits for a person")
    podwall(RUN, code=3)
    count()

    heading("3. Approved, then failed: the agent finishes, but the help desk is down")
    [question] = json.loads(quietly("inbox", "--json"))
    podwall(f"""answer {question["id"]} '{{"approved": true}}' --by supervisor""")
    podwall(RUN, down="desk", code=1)
    count()

    heading("4. Undone: the e-mail cannot be taken back, so a person lets it stand")
    podwall("resolve t2 send_email --keep --by support-oncall")
    podwall(RUN, code=1)
    count()

    folder, command = shlex.quote(os.getcwd()), shlex.join(PODWALL)
    print(f"\nTo read the run, or see it in a browser:\n  cd {folder}")
    print(f"  {command} show t2\n  {command} console")


if __name__ == "__main__":
    main(*sys.argv[1:])
