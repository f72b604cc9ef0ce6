"""`podwall contracts push`, `pull` and `check`."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.findings import show_changed_contract
from podwall.cli.options import AppName, Json
from podwall.define.choreography import Choreography
from podwall.define.pipeline import Pipeline
from podwall.define.program import Program

if TYPE_CHECKING:
    from podwall.integrations.unity.functions import FunctionCheck
    from podwall.integrations.unity.registry import ContractCheck

Schema = Annotated[str, typer.Argument(metavar="CATALOG.SCHEMA", help="Where they are kept.")]

contracts = typer.Typer(help="Keep contracts' schemas in Unity Catalog.", no_args_is_help=True)


@contracts.command()
def push(app: AppName, schema: Schema, as_json: Json = False) -> None:
    """Register the app's contracts. If one is incompatible, write none and exit with 1."""
    from podwall.integrations.unity.registry import Registry

    registry, ok = Registry(schema), False
    try:
        verdicts = asyncio.run(registry.push(_programs(app)))
        ok = all(verdict.status != "incompatible" for verdict in verdicts)
    finally:
        if registry.written and not ok:
            output.warn(f"A push is not atomic. It has written: {', '.join(registry.written)}.")
    if as_json:
        output.emit({"ok": ok, "contracts": [asdict(verdict) for verdict in verdicts]})
    else:
        _show(verdicts, [])
        pushed = output.count(sum(v.status != "unchanged" for v in verdicts), "contract")
        output.say(f"Pushed {pushed} to {schema}." if ok else "The push was refused.")
    raise typer.Exit(0 if ok else 1)


@contracts.command()
def check(app: AppName, schema: Schema, as_json: Json = False) -> None:
    """Compare the app's contracts and governed functions with the catalog. It changes nothing."""
    from podwall.integrations.unity.functions import check_functions
    from podwall.integrations.unity.registry import Registry

    registry, programs = Registry(schema), _programs(app)
    verdicts, fits = asyncio.run(registry.check(programs)), asyncio.run(check_functions(programs))
    ok = all(v.status != "incompatible" for v in verdicts) and not any(f.misfit for f in fits)
    if as_json:
        found = {"contracts": [*map(asdict, verdicts)], "functions": [*map(asdict, fits)]}
        output.emit({"ok": ok} | found)
    else:
        _show(verdicts, fits)
        output.say(f"This code {'fits' if ok else 'does not fit'} the catalog.")
        if ok:
            output.say("Revisions that you may not execute are hidden, and were not compared.")
    raise typer.Exit(0 if ok else 1)


@contracts.command()
def pull(
    schema: Schema,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")],
    as_json: Json = False,
) -> None:
    """Write each version of each contract to a JSON Schema file, such as DIR/score.v2.json."""
    from podwall.integrations.unity.registry import Registry

    pulled = []
    for one in asyncio.run(Registry(schema).pull()):
        file = folder / f"{one.stem}.v{one.version}.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(one.json_schema, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}.") from None
        pulled.append(
            one.model_dump(include={"contract", "version", "revision"}) | {"file": str(file)}
        )
    if as_json:
        output.emit(pulled)
    elif pulled:
        output.table(list(pulled[0]), [list(row.values()) for row in pulled])
    else:
        output.say(f"{schema} holds no contracts.")


def _programs(app: str) -> list[Program]:
    loaded = load(app)
    programs = [pipeline._program for pipeline in loaded.all_of(Pipeline).values()]
    programs += [p for each in loaded.all_of(Choreography).values() for p in each._programs]
    if not programs:
        raise InputError(f"{app} has no pipeline and no choreography.")
    return programs


def _show(verdicts: "list[ContractCheck]", fits: "list[FunctionCheck]") -> None:
    if verdicts:
        rows = [(verdict.contract, verdict.version, verdict.status) for verdict in verdicts]
        output.table(("contract", "version", "status"), rows)
    for verdict in verdicts:
        if verdict.changes:
            output.say()
            show_changed_contract(verdict.contract, verdict.version, verdict.changes)
    for fit in fits:
        verdict_text = f"does not fit: {output.line(fit.misfit)}" if fit.misfit else "fits"
        output.say(f"Stage '{fit.stage}' calls {fit.function}, which {verdict_text}.")
