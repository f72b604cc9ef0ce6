"""`podwall inbox`."""

import json
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import By, Json, Ledger, reading, writing
from podwall.cli.transcripts import show_approval
from podwall.define.compatibility import Schema, options_of
from podwall.investigate import views
from podwall.ledger import inbox as entries
from podwall.work.runs.requests import author_of


def inbox(
    entry: Annotated[
        str | None, typer.Argument(metavar="ID", help="Show this question or page in full.")
    ] = None,
    owner: Annotated[
        str | None, typer.Option("--owner", metavar="NAME", help="Only this owner's.")
    ] = None,
    dismiss: Annotated[bool, typer.Option("--dismiss", help="Close the page ID.")] = False,
    every: Annotated[
        bool, typer.Option("--all", help="With --dismiss: close every page, or all of --owner's.")
    ] = False,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """List the open questions and pages, the oldest first."""
    if (dismiss or every) and not (dismiss and every == (entry is None)):
        raise InputError("To close pages: podwall inbox ID --dismiss, or --dismiss --all")
    if every:
        _dismiss_all(ledger, owner, author_of(by).actor, as_json)
        return
    if entry is None:
        _list(ledger, owner, as_json)
        return
    with (writing if dismiss else reading)(ledger) as tx:
        if dismiss:
            entries.dismiss(tx, entry, author_of(by).actor)
        view = views.inbox_detail(tx, entries.get(tx, entry))
    if as_json:
        output.emit(view)
    elif dismiss:
        output.say(f"Closed the page {entry}.")
    else:
        _show(view)


def _dismiss_all(ledger: str | None, owner: str | None, by: str, as_json: bool) -> None:
    with writing(ledger) as tx:
        chosen = entries.open_items(tx, owner=owner, kind="page")
        pages = [entries.dismiss(tx, page.id, by) for page in chosen]
    if as_json:
        output.emit([views.inbox_entry(page) for page in pages])
    else:
        output.say(f"Closed {output.count(len(pages), 'page')}.")


def _list(ledger: str | None, owner: str | None, as_json: bool) -> None:
    with reading(ledger) as tx:
        items = entries.open_items(tx, owner=owner)
    if as_json:
        output.emit([views.inbox_entry(item) for item in items])
    elif items:
        rows = [
            (item.id, item.kind, item.owner, item.run, output.line(item.text.split("\n")[0], 120))
            for item in items
        ]
        output.table(("id", "kind", "owner", "run", "text"), rows)
        output.warn(f"See one in full: {output.command('inbox', 'ID')}")
    else:
        output.say("The inbox is empty.")


def _show(view: views.View) -> None:
    closed = "" if view["opened"] else " It is closed."
    if view["closed_by"]:
        closed = f" {view['closed_by']} dismissed it."
    origin = f", from run '{view['run']}'" if view["run"] else ""
    output.say(output.line(f"A {view['kind']} for {view['owner']}{origin}.{closed}"))
    output.say(f"\n{output.on_ledger(view['text'])}\n")
    if view["tool"] is not None:
        show_approval(view)
    else:
        for value in view["about"]:
            output.say(f"About: {json.dumps(value, indent=2, ensure_ascii=False)}")
    if view["until"]:
        output.say(f"Open until {view['until']}.")
    if view["opened"] and view["kind"] == "page":
        dismiss = output.command("inbox", view["id"], options=["--dismiss"])
        output.say(f"Once it is dealt with: {dismiss}")
    elif view["opened"] and view["tool"] is not None:
        approve, refuse = '{"approved": true}', '{"approved": false, "note": "TEXT"}'
        output.say(f"Read all of it: {output.command('inbox', view['id'], options=['--json'])}")
        output.say(f"Approve it: {output.command('answer', view['id'], approve)}")
        output.say(f"Refuse it: {output.command('answer', view['id'], refuse)}")
    elif view["opened"]:
        form = _form(view["schema"], view["schema"])
        output.say(f"\nAnswer it: {output.command('answer', view['id'], form)}")
        output.say("A field marked ? may be left out. --json gives the whole schema.")


def _form(schema: Schema, root: Schema, depth: int = 4) -> str:
    """A value's shape, as JSON with blanks to fill in."""
    forms = []
    for option in options_of(schema, root):
        kind = option.get("type", "any")
        if values := [option["const"]] if "const" in option else option.get("enum"):
            forms += [output.brief(value) for value in values]
        elif "properties" in option and depth:
            fields = (
                f"{output.brief(name)}{'?' * (name not in option.get('required', ()))}: "
                + _form(field, root, depth - 1)
                for name, field in option["properties"].items()
            )
            forms.append(f"{{{', '.join(fields)}}}")
        elif kind == "array" and depth:
            forms.append(f"[{_form(option.get('items') or {}, root, depth - 1)}, ...]")
        elif kind == "string":
            forms.append(f'"{option.get("format", "text").upper()}"')
        else:
            forms.append({"boolean": "true|false", "null": "null"}.get(kind, kind.upper()))
    return "|".join(forms)
