"""All that holds some runs' data: their copies, their events, and what those events set off."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from podwall.choreography.rules import Message, run_id_of
from podwall.core.values import ENDED
from podwall.ledger import exports, origins, runs
from podwall.ledger.bus import messages
from podwall.ledger.bus.messages import Delivery
from podwall.ledger.queues import places
from podwall.ledger.sql import Tx


def contradicts(run: runs.RunSummary, labels: Mapping[str, str]) -> bool:
    """Whether the run has another value for one of these labels, and so is about someone else."""
    return any(run.labels.get(name, text) != text for name, text in labels.items())


class Correlation:
    """The events and deliveries of one, by what led to them."""

    def __init__(self, tx: Tx, name: str) -> None:
        self.events = {one.message.id: one.message for one in messages.correlated(tx, name)}
        self.closures = list(messages.closures_of(tx, name).values())
        self.effects: defaultdict[str | None, list[Message]] = defaultdict(list)  # by their cause
        self.deliveries: defaultdict[str, list[Delivery]] = defaultdict(list)  # by event
        for message in self.events.values():
            self.effects[message.cause].append(message)
        everyone = messages.deliveries_of(tx, name)
        for delivery in everyone:
            self.deliveries[delivery.event].append(delivery)
        ids = [one.run for one in everyone if one.run] + [c.undo for c in self.closures if c.undo]
        self.runs = runs.among(tx, ids)


class Scope:
    """`labels` are those that chose the first runs, if any did."""

    def __init__(self, tx: Tx, first: Iterable[str], labels: Mapping[str, str]) -> None:
        self._tx, self._labels = tx, labels
        self.runs: set[str] = set()
        self.pruned: set[str] = set()  # gone or never started, though rows may name them
        self.events: dict[str, Message] = {}
        self.deliveries: list[Delivery] = []
        self.correlations: dict[str, Correlation] = {}
        self.open: dict[str, str] = {}  # the runs that stand in the way, each with a reason
        self.publishers: set[str] = set()  # runs that stay, though an event of theirs goes
        new = set(first)
        while new:
            found = {other for run_id in new for other in self._add_run(run_id)}
            found.update(copy for copy, _ in origins.copies_of(tx, new))
            new = found - self.runs - self.pruned or self._lone_publishers()

    def lock(self) -> bool:
        """Whether that took a new lock, so that the scope may have changed while it waited."""
        tx, before = self._tx, len(self._tx.locked)
        # One call would sort the names, and put correlations before runs. Workers do the opposite.
        tx.lock(*(f"run:{run_id}" for run_id in self.runs))
        tx.lock(*(f"correlation:{name}" for name in self.correlations))
        tx.lock(*(f"sequence:{key}" for key in places.sequences_of(tx, self.runs)))
        return len(tx.locked) > before

    def _add_run(self, run_id: str) -> list[str]:
        """Gives the runs that must go with it, besides its copies."""
        tx = self._tx
        if (run := runs.find(tx, run_id)) is None:
            self.pruned.add(run_id)
            # A delivery has the id of its first run, even if it was dead before that could start.
            delivery = messages.find_delivery(tx, run_id)
            return self._add_event(delivery.correlation, delivery.event) if delivery else []
        self.runs.add(run_id)
        if run.status not in ENDED:
            self.open[run_id] = f"is {run.status}"
        for later in places.open_after(tx, run_id):
            self.open.setdefault(later, f"comes after '{run_id}' in its sequence, and is open")
        links = exports.start_event(tx, run_id).links
        if "correlation" not in links:
            return []
        return self._add_event(links["correlation"], links.get("event", ""))

    def _correlation(self, name: str) -> Correlation:
        if name not in self.correlations:
            found = self.correlations[name] = Correlation(self._tx, name)
            for run in found.runs:
                if run.status not in ENDED:
                    self.open.setdefault(run.id, f"is {run.status} in the correlation '{name}'")
        return self.correlations[name]

    def _add_event(self, name: str, event: str) -> list[str]:
        """Add it and all that followed from it, and give the runs that those events started."""
        correlation, found = self._correlation(name), []
        todo = [correlation.events[event]] if event in correlation.events else []
        while todo:
            if (message := todo.pop()).id in self.events:
                continue
            self.events[message.id] = message
            todo += correlation.effects[message.id]
            for one in correlation.deliveries[message.id]:
                self.deliveries.append(one)
                tried = (run_id_of(one.event, one.subscriber, n + 1) for n in range(one.tries))
                found += [run_id for run_id in tried if not self._is_unrelated(run_id, one)]
                found += [
                    c.undo for c in correlation.closures if c.undo and c.closing.delivery == one.id
                ]
        return found

    def _is_unrelated(self, run_id: str, delivery: Delivery) -> bool:
        """A delivery dies if a run that it did not start has its id already."""
        return (
            runs.find(self._tx, run_id) is not None
            and exports.start_event(self._tx, run_id).links.get("event") != delivery.event
        )

    def _lone_publishers(self) -> set[str]:
        """A run's output holds the events that it published, so it goes if they all do.

        It stays if its correlation is also about others, since its own event would take them along.
        """
        going, self.publishers = set[str](), set()
        for correlation in self.correlations.values():
            is_own = bool(self._labels) and not any(
                contradicts(run, self._labels) for run in correlation.runs
            )
            publishers = {True: set[str | None](), False: set[str | None]()}
            for message in correlation.events.values():
                publishers[message.id in self.events].add(message.run)
            for run_id in publishers[True] & {run.id for run in correlation.runs} - self.runs:
                assert run_id is not None
                is_lone = is_own and run_id not in publishers[False]
                (going if is_lone else self.publishers).add(run_id)
        return going
