"""A streamed reply as progress events.

Each piece names its `stream` and its `take`. Of one stream, only the pieces of the take that came
last stand. A new take begins after a retry, after a crash, and when a reply is asked for again.
"""

import hashlib
import time
from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)

from podwall.define.context import CURRENT
from podwall.integrations.metering import token_budget

_PAUSE = 0.25  # between two pieces of text, since each is an event in the ledger


class Pieces:
    """Those of one run of an agent within one attempt."""

    def __init__(self, agent: str) -> None:
        self._agent, self._withdrawals = agent, 0
        self._standing: list[dict[str, str]] = []
        self._text = self._unsent = ""  # of the latest reply

    async def relay(self, _: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        sent_at = 0.0
        async for event in events:
            match event:
                case PartStartEvent(part=TextPart(content=piece)):
                    self._unsent += piece
                case PartDeltaEvent(delta=TextPartDelta(content_delta=piece)):
                    self._unsent += piece
                case FunctionToolCallEvent():
                    self.send_tool(event.part.tool_name)
            if self._unsent and time.monotonic() >= sent_at + _PAUSE:
                self._flush()
                sent_at = time.monotonic()
        self._flush()

    def send_tool(self, name: str) -> None:
        self._standing.append({"tool": name})
        self._send({"tool": name})

    def keep_reply(self) -> None:
        self._flush()  # the reply is judged before its stream has ended
        if self._text:
            self._standing.append({"text": self._text})
        self._text = ""

    def withdraw_reply(self) -> None:
        """Begin a new take, which repeats all that came before the latest reply."""
        self._withdrawals += 1
        self._text = self._unsent = ""
        for data in self._standing or [{"text": ""}]:
            self._send(data)

    def _flush(self) -> None:
        if self._unsent:
            self._send({"text": self._unsent})
            self._text, self._unsent = self._text + self._unsent, ""

    def _send(self, data: dict[str, str]) -> None:
        current, budget = CURRENT.get(None), token_budget()
        if current is None:
            return
        # The attempt's number stays the same after a crash, but its token does not.
        take = f"{budget and budget.attempt.token} {current.attempt} {self._withdrawals}"
        place = {
            "agent": self._agent,
            "attempt": current.attempt,
            "stream": current.key_for(self._agent)[:12],
            "take": hashlib.sha256(take.encode()).hexdigest()[:12],
        }
        current.progress(place | data)
