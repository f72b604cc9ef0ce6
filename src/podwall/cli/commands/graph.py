"""`podwall graph`."""

from dataclasses import asdict
from typing import Annotated

import typer

from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.options import AppName, Json
from podwall.define.pipeline import program_of
from podwall.investigate import drawing


def graph(
    app: AppName,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw a Mermaid flowchart.")] = False,
    as_json: Json = False,
) -> None:
    """Draw a pipeline, without running it."""
    output.reserve_stdout()
    drawn = program_of(load(app).pipeline()).graph
    if as_json:
        named: dict[str, object] = {
            "pipeline": drawn.name,
            "owner": drawn.owner,
            "labels": list(drawn.labels),
        }
        named |= {"queue": drawn.queue and asdict(drawn.queue), "one_at_a_time": drawn.sequence}
        output.emit(named | asdict(drawing.draw(drawn)) | {"mermaid": drawing.as_mermaid(drawn)})
    else:
        output.say(drawing.as_mermaid(drawn) if mermaid else drawing.as_text(drawn))
