"""One version: its data, its parents, and how it differs from one of them."""

from fastapi import Request, Response

from podwall.console.calls import call_around
from podwall.console.origins import giver_of, timed_out
from podwall.console.passages import changed_words
from podwall.console.rendering import page
from podwall.investigate import views
from podwall.investigate.diff import diff_versions
from podwall.ledger import payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.history import Version
from podwall.ledger.sql import Tx


def show_version(
    request: Request, tx: Tx, analysis: RunAnalysis, number: int, against: int | None, *, raw: bool
) -> Response:
    versions, sealed = analysis.history.versions, analysis.version_named(str(number))
    if raw:
        return Response(payloads.raw(tx, sealed.digest), media_type="application/json")
    other = (
        _previous_of_contract(versions, sealed)
        if against is None
        else analysis.version_named(str(against))
    )
    return page(
        request,
        tx,
        "version",
        run=analysis.history.summary,
        version=views.version(tx, sealed),
        place_of=analysis.place_of,
        sealed=sealed,
        total=len(versions),
        parents=[versions[parent] for parent in sealed.parents],
        children=[one for one in versions if number in one.parents],
        call=call_around(analysis, sealed.step),
        other=other,
        changes=diff_versions(tx, other, sealed)["changes"] if other else [],
        changed_words=changed_words,
        timed_out=timed_out(analysis),
        giver=giver_of(analysis, sealed),
    )


def _previous_of_contract(versions: list[Version], sealed: Version) -> Version | None:
    """The latest ancestor of the same contract, of which this is likely a revision."""
    ancestors = set(sealed.parents)
    for one in reversed(versions[: sealed.version]):
        if one.version in ancestors:
            if one.contract == sealed.contract:
                return one
            ancestors.update(one.parents)
    return None
