"""`Schedule`: a pipeline that is started at the times of a cron expression."""

import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSimError

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.limits import NAME_LENGTH
from podwall.define.pipeline import Pipeline, program_of
from podwall.define.policies import check_name
from podwall.scheduling import ScheduleSpec

_MOST_CATCH_UP = 1000


class Schedule:
    """Starts a pipeline at set times. Give it to `Runtime(serve=[...])`, or keep it in the app.

    A run's id is `NAME@` and its instant in UTC, so any number of workers start it once.

    Args:
        pipeline: It takes the instant as a `datetime` in the zone `tz`, or what `input` gives.
        cron: Five fields, as in "0 2 * * *". With six, the first is the second.
        tz: A time zone's name, such as "Europe/Berlin". Default: "UTC". A time of day that a clock
            change repeats fires once, and one that it leaves out fires at the change.
        name: The ledger keeps one schedule for each name. Default: the pipeline's name.
        input: A function, sync or async, from the instant to the run's input. Each worker may call
            it, so it must have no effect. Default: none.
        overlap: With "skip", the default, an instant is skipped while the last run has not ended.
            With "allow" it runs anyway.
        catch_up: How many of the latest missed instants run after downtime, one after another.
            Default: 1. A new or resumed schedule catches nothing up.
    """

    def __init__(
        self,
        pipeline: Pipeline[Any, Any],
        *,
        cron: str,
        tz: str = "UTC",
        name: str | None = None,
        input: Callable[[datetime], object] | None = None,
        overlap: Literal["skip", "allow"] = "skip",
        catch_up: int = 1,
    ) -> None:
        self._pipeline, self._program, self._input = pipeline, program_of(pipeline), input
        self.name = check_name(pipeline.name if name is None else name, "A schedule")
        who = f"Schedule '{self.name}'"
        if overlap not in ("skip", "allow"):
            raise DefinitionError(f'{who}: overlap= takes "skip" or "allow", not {overlap!r:.40}.')
        if not isinstance(catch_up, int) or not 0 <= catch_up <= _MOST_CATCH_UP:
            raise DefinitionError(
                f"{who}: catch_up= takes a whole number from 0 to {_MOST_CATCH_UP:,}, "
                f"not {catch_up!r:.40}."
            )
        if input is not None and not callable(input):
            raise DefinitionError(f"{who}: input= takes a function of the instant.")
        try:
            zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise DefinitionError(
                f"{who}: {tz!r:.80} is no known time zone. Give a name such as 'Europe/Berlin'."
            ) from None
        text = " ".join(str(cron).split())
        self._spec = ScheduleSpec(self.name, pipeline.name, text, tz, overlap == "allow", catch_up)
        first = _first_instant(who, self._spec)
        if len(self._spec.run_id(first)) > NAME_LENGTH:
            raise DefinitionError(f"{who}: its name is too long to be part of a run's id.")
        if input is None:
            contract = self._program.inputs[0].contract
            try:
                contract.seal(datetime.fromtimestamp(first, zone), coerce=True, require=False)
            except ContractError:
                raise DefinitionError(
                    f"{who}: '{pipeline.name}' takes {contract.name}, and not the instant as a "
                    "datetime. Give input= a function that makes one from the other."
                ) from None

    def __repr__(self) -> str:
        return f"<schedule '{self.name}'>"


def _first_instant(who: str, spec: ScheduleSpec) -> float:
    try:
        if len(spec.cron.split()) not in (5, 6):
            raise CronSimError("Wrong number of fields")
        return next(spec.instants(time.time()))
    except CronSimError as error:
        raise DefinitionError(
            f"{who}: {spec.cron!r:.80} is no cron expression: {str(error).lower()}. Its fields are "
            "[second] minute hour day month weekday, as in '0 2 * * *'."
        ) from None
    except StopIteration:
        raise DefinitionError(f"{who}: {spec.cron!r:.80} names no time that will come.") from None


def schedules_in(served: Iterable[object]) -> list[Schedule]:
    """Refuses two with one name, since in the ledger the second would replace the first."""
    found: dict[str, Schedule] = {}
    for each in served:
        if isinstance(each, Schedule) and found.setdefault(each.name, each) is not each:
            raise DefinitionError(f"Two schedules are named '{each.name}'. Give one a name=.")
    return [*found.values()]
