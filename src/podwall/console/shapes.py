"""The API's replies, as OpenAPI describes them. `investigate.views` makes them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from podwall.core.values import ErrorKind, Status


class Refusal(BaseModel):
    detail: str = Field(description="The cause, with the field if there is one.")


class Failure(BaseModel):
    stage: str
    kind: ErrorKind
    message: str


class RunStatus(BaseModel):
    id: str
    status: Status


class Usage(BaseModel):
    tokens: int
    dollars: str | None = Field(description="Such as 0.0125. Null if some model had no price.")


class Run(RunStatus):
    output: Any = Field(description="The pipeline's result once it has completed, and else null.")
    error: Failure | None
    usage: Usage
    pipeline: str
    owner: str
    created: datetime
    updated: datetime
    labels: dict[str, str]


class Wait(BaseModel):
    queue: str | None
    ahead: str | None = Field(description="The run that has the turn in its sequence.")
    since: datetime | None
    runs: list[str] = Field(description="Some of those that must move first.")
    text: str


class OneRun(Run):
    queued: Wait | None = Field(None, description="What it waits for. Only a queued run has it.")


class Queue(BaseModel):
    name: str
    concurrency: int
    active: int
    queued: int
    oldest: datetime | None = Field(description="Since when a run has been queued.")


class Schedule(BaseModel):
    name: str
    pipeline: str
    cron: str
    tz: str
    served: bool = Field(description="Whether a living worker fires it.")
    paused: bool
    paused_by: str | None
    next: datetime | None
    last: datetime | None
    last_run: str | None
    skipped: datetime | None
    skips: int


class AskedSchedule(Schedule):
    run: str = Field(description="The id of the run that a worker will start.")


class Entry(BaseModel):
    id: str
    run: str | None
    owner: str
    kind: Literal["question", "page"]
    text: str
    opened: datetime | None = Field(description="Null once it is closed.")
    until: datetime | None
    closed_by: str | None = Field(description="Who dismissed the page.")


class WholeEntry(Entry):
    about: list[Any] = Field(description="The values that a question shows.")
    answer: dict[str, Any] | None = Field(alias="schema", description="Of a question's answer.")
    tool: str | None = Field(description="If it asks to approve an agent's call: the tool.")


class Published(BaseModel):
    id: str


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


Responses = dict[int | str, dict[str, Any]]

REFUSALS: Responses = {
    status: {"model": Refusal, "description": description}
    for status, description in {
        401: "The token is missing or wrong.",
        403: "The user may not do this, or it came from another origin or not by loopback.",
        404: "There is no such thing, or it is another owner's.",
        409: "A rival came first, or the run is in no state to take this.",
        413: "The body is past the limit of 16 MiB.",
        422: "The request breaks its contract. Nothing was changed.",
        503: "The ledger cannot be reached.",
    }.items()
}
FULL: Responses = {429: {"model": Refusal, "description": "The pipeline's queue is full."}}
STREAM: Responses = {
    200: {"description": "One message for each event.", "content": {"text/event-stream": {}}},
    204: {"description": "The run has ended, and has no later event."},
}
