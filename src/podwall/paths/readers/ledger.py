"""A podwall ledger: each version that a stage read is a message from the stage that made it."""

from contextlib import closing

from podwall.base.errors import InputError, NotFoundError
from podwall.ledger import handoffs
from podwall.ledger.database import Database
from podwall.ledger.location import is_connection_string
from podwall.paths.log import LogBuilder


def read_ledger(location: str, only: str | None, log: LogBuilder) -> str:
    """Read the runs of one pipeline or of all, and give the ledger's name, without a password."""
    pipelines = set()
    with closing(_open(location)) as database, database.read() as tx:
        for run, pipeline, version, producer, consumer in handoffs.every(tx):
            pipelines.add(pipeline)
            if only in (None, pipeline):
                # Two ledgers may each have a run of this id.
                log.add(f"{database.name}\0{run}", version, producer, consumer)
    known = ", ".join(sorted(pipelines))
    if only is None and len(pipelines) > 1:
        log.remark(f"{database.name} mixes the pipelines {known}. Choose one with --pipeline.")
    if only is not None and pipelines and only not in pipelines:
        raise InputError(f"{database.name} has no handoffs of {only!r}. It has those of {known}.")
    return database.name


def _open(location: str) -> Database:
    try:
        return Database(location, create=False)
    except NotFoundError:
        if is_connection_string(location):
            raise InputError("There is no podwall ledger at that URL.") from None
        raise InputError(f"{location} is a database, but not a podwall ledger.") from None
