"""A shop's support agent. It refunds orders in ./shop.db, and sends e-mail through an MCP server.

    python demo.py                              # a ticket is killed, approved, failed and undone
    podwall run app.py:desk small.json --id t1
    podwall show t1                             # the transcript
    podwall run app.py:desk large.json --id t2  # waits for a supervisor: see podwall inbox
    python shop.py                              # the refunds. The e-mails are in outbox.jsonl

The messages of one ticket are a conversation, which the agent remembers. To watch it reply:

    podwall serve app.py &
    python client.py small.json
    python client.py follow-up.json             # http://127.0.0.1:8720 has the whole conversation

It needs podwall[mcp], and to serve, podwall[console].
The model is a script, which understands nothing, unless you name a real one.

    SUPPORT_MODEL        a model, such as openai:gpt-5
    SUPPORT_MAIL_URL     an MCP server to use in place of mail_server.py
    SUPPORT_REQUEST_LOG  a file to which the script adds a line for each request
    SUPPORT_DOWN=worker  the process is killed after a refund, before podwall has its result
    SUPPORT_DOWN=desk    the last stage fails. The e-mail cannot be undone, so the run is stuck
                         until `podwall resolve RUN send_email --keep` takes the refunds back
"""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import scripted_model
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from shop import Order, Shop

from podwall import Queue, Ref, Resource, Retry, Runtime, agent_loop, context, pipeline, stage, tool

SHOP = Resource[Shop]("shop")
APPROVAL_ABOVE = 100  # euros

POLICY = """You answer a shop's support tickets. Look up each order that the customer names. Refund
a delivered order in full if it arrived broken. Then send the customer one e-mail that says what you
did, and end with one line for the support desk."""


class Ticket(BaseModel):
    id: str
    customer: str  # an e-mail address, which the help desk has verified
    text: str


@stage
def look_up_order(ticket: Ticket, order: str) -> Order | None:
    """Find one of this customer's orders by its id."""
    return SHOP.get().order(order, ticket.customer)


# A compensation goes by the key, since the result is None when the stage was cut short.
def take_back(result: str | None) -> None:
    SHOP.get().take_back(context().key)


@stage(compensate=take_back, retry=Retry(attempts=3))
def refund(ticket: Ticket, order: str, euros: Annotated[int, Field(gt=0)]) -> str:
    """Refund all or part of an order. An order can have one refund."""
    SHOP.get().refund(context().key, order, euros)
    if os.environ.get("SUPPORT_DOWN") == "worker":
        os.kill(os.getpid(), signal.SIGKILL)
    return f"Refunded {euros} euros of order {order}."


def within_policy(ticket: Ticket, order: str, euros: int) -> str | None:
    # Only the shop refuses a second refund. In a check, that would refuse a replay of the first.
    found = SHOP.get().order(order, ticket.customer)
    if found is None:
        return "That order is not this customer's."
    return None if euros <= found.euros else f"That order cost only {found.euros} euros."


def is_large(ticket: Ticket, order: str, euros: int) -> bool:
    return euros > APPROVAL_ABOVE


def to_a_customer(name: str, arguments: dict[str, Any]) -> str | None:
    return None if SHOP.get().has_customer(arguments.get("to")) else "That is no customer of ours."


def text_of(ticket: Ticket) -> str:
    return f"Ticket {ticket.id}, from {ticket.customer}:\n{ticket.text}"


mail = MCPToolset(os.environ.get("SUPPORT_MAIL_URL") or Path(__file__).with_name("mail_server.py"))
model = os.environ.get("SUPPORT_MODEL") or scripted_model.MODEL

support = agent_loop(
    Agent(model, instructions=POLICY, toolsets=[mail]),
    name="support",
    prompt=text_of,
    at_most=12,
    remember=True,
    stream=True,
    retry=Retry(attempts=3),
    tools=[
        tool(look_up_order, given=["ticket"]),
        tool(
            refund,
            given=["ticket"],
            check=within_policy,
            ask="supervisors",
            ask_when=is_large,
            ask_timeout=timedelta(days=2),
        ),
        tool("send_email", check=to_a_customer, irreversible=True),
    ],
)


@stage
def close_ticket(ticket: Ticket, summary: str) -> str:
    if os.environ.get("SUPPORT_DOWN") == "desk":
        raise ConnectionError("the help desk is down (SUPPORT_DOWN)")
    return f"{ticket.id} closed: {summary}"


@pipeline(
    owner="support-oncall",
    tokens=200_000,
    labels=lambda ticket: {"customer": ticket.customer, "ticket": ticket.id},
    queue=Queue("support", concurrency=20, fair_by="customer"),
    one_at_a_time=("customer", "ticket"),
)
def desk(ticket: Ref[Ticket]) -> Ref[str]:
    return close_ticket(ticket, support(ticket))


@asynccontextmanager
async def runtime() -> AsyncIterator[Runtime]:
    """The command line takes its resources from here."""
    with closing(Shop("shop.db")) as shop:
        async with Runtime(resources={SHOP: shop}) as running:
            yield running
