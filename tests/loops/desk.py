"""A support desk's agent loop, for the tests of the Sandbox, the drills, replay and fork."""

from pydantic import BaseModel
from pydantic_ai import Agent

from podwall import Fatal, Ref, Resource, Retry, agent_loop, context, pipeline, stage, tool

SHOP = Resource["Shop"]("shop")


class Shop:
    def __init__(self):
        self.calls, self.refunds, self.mails, self.is_shut = [], {}, [], False


class Ticket(BaseModel):
    text: str
    orders: list[str] = ["A1", "A2"]


TICKET = Ticket(text="Help")


def enter():
    SHOP.get().calls.append(context().stage)
    return SHOP.get()


def text_of(ticket: Ticket) -> str:
    return ticket.text


def take_back() -> None:
    SHOP.get().refunds.pop(context().key, None)


@stage(compensate=take_back, retry=Retry(attempts=2))
async def refund(ticket: Ticket, order: str, amount: int) -> str:
    enter().refunds[context().key] = amount
    return f"refunded {amount}"


def within_policy(ticket: Ticket, order: str, amount: int) -> str | None:
    return None if order in ticket.orders else "Not this customer's."


def is_large(ticket: Ticket, order: str, amount: int) -> bool:
    return amount > 100


@stage
async def look_up(order: str) -> str:
    enter()
    if order == "gone":
        raise ConnectionError("There is no such order")
    return f"{order} is late"


async def send_mail(to: str) -> str:
    enter().mails.append(to)
    return "sent"


def add_note(text: str) -> str:
    enter()
    return f"noted {text}"


@stage
async def close(reply: str) -> str:
    if SHOP.get().is_shut:
        raise Fatal("The desk is shut.")
    return reply


def support_with(model="openai:gpt-5", *, check=within_policy, more=(), **options):
    return agent_loop(
        Agent(model, tools=[send_mail, add_note], defer_model_check=True),
        name="support",
        prompt=options.pop("prompt", text_of),
        at_most=6,
        tools=[
            look_up,
            tool(refund, given=["ticket"], check=check, ask="supervisors", ask_when=is_large),
            tool("send_*", irreversible=True),
            *more,
        ],
        **options,
    )


def desk_of(loop):
    @pipeline(owner="desk")
    def desk(ticket: Ref[Ticket]) -> Ref[str]:
        return close(loop(ticket))

    return desk
