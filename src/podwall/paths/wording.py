"""The report in sentences, which the terminal and the page share. Names are not yet escaped."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from podwall.base.text import count
from podwall.paths.folding import REPEATED_BLOCK
from podwall.paths.log import Route
from podwall.paths.outline import waves
from podwall.paths.regions import Region
from podwall.paths.report import LogReport
from podwall.paths.scripts import HABIT, NOISE, VARIES
from podwall.paths.structure import ENOUGH_RUNS, SWARM_AGENTS, SWARM_MESSAGES, SWARM_STRAYS, Shape

_NAME_WIDTH = 40
_MOST_NAMES = 8
_MOST_STEPS = 24

QUESTIONS = [
    "Do several answers compete?",
    "Does disagreement carry information?",
    "Can code judge the result?",
]
THRESHOLDS = [
    f"A place varies when {VARIES:.0%} of the runs leave its script and {HABIT:.0%} leave it in "
    f"the same way, or when {NOISE:.0%} leave it.",
    "No such region is a pipeline, one is a branch point, and more are a swarm.",
    f"One region is a swarm too if it has {SWARM_MESSAGES:.0%} of the messages and "
    f"{SWARM_AGENTS:.0%} of the agents, and is more than one choice of route.",
    f"So is a log in which over {SWARM_STRAYS:.0%} of the runs stray outside the regions.",
    f"A verdict needs {ENOUGH_RUNS} runs.",
]


def percent(share: float) -> str:
    """Never rounded to all or to none."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def short(name: str, width: int = _NAME_WIDTH) -> str:
    return name if len(name) <= width else name[: width - 3] + "..."


def names(agents: Sequence[str]) -> str:
    more = f" and {len(agents) - _MOST_NAMES:,} more" if len(agents) > _MOST_NAMES else ""
    return ", ".join(map(short, agents[:_MOST_NAMES])) + more


def totals(report: LogReport) -> str:
    return (
        f"{count(report.runs, 'run')}, {count(report.messages, 'message')}, "
        f"{count(len(report.agents), 'agent')}. "
        f"Links in use: {report.links_used:,} of {report.links_possible:,} possible."
    )


def headline(report: LogReport) -> str:
    found = report.structure
    if found.shape is Shape.PIPELINE:
        return "The runs follow one script, apart from loops and the order of parallel replies."
    if found.shape is Shape.BRANCH_POINT:
        return f"The runs follow one script but for one region: {names(found.regions[0].agents)}."
    if len(found.regions) > 1:
        return f"The runs vary in {len(found.regions)} separate regions."
    if found.strays_everywhere:
        return "Most runs leave the script, each in a different place."
    return "The runs vary nearly everywhere."


def caution(report: LogReport) -> str | None:
    if report.has_enough_runs:
        return None
    return (
        f"Too few runs to tell: the verdict rests on {count(report.runs, 'run')}, and needs "
        f"{ENOUGH_RUNS}. More runs may show routes that these do not."
    )


def figures(report: LogReport) -> Iterator[str]:
    found = report.structure
    if found.runs < report.runs:
        yield f"The figures below are of an even sample of {found.runs:,} runs."
    yield (
        f"With loops and parallel order folded, the runs take {count(len(found.routes), 'route')}; "
        f"the commonest has {percent(max(found.routes.values()) / found.runs)} of them."
    )
    if not found.varies_everywhere:
        where = " outside the regions" if found.regions else ""
        yield f"{percent(found.on_spine)} of the runs keep to the script{where}."
    if found.regions:
        yield (
            f"Regions that vary: {len(found.regions)}, with "
            f"{percent(found.message_share(*found.regions))} of the messages and "
            f"{percent(found.agent_share(*found.regions))} of the agents."
        )


def route(report: LogReport, codes: Route, most: int = _MOST_STEPS, arrow: str = " -> ") -> str:
    """`a -> (b -> a) x3 -> c`. A semicolon marks a message from another than the last recipient."""
    text, previous, at = "", None, 0
    while at < len(codes) and most > 0:
        repeated = REPEATED_BLOCK.match(codes, at)
        block = report.edges(repeated[1] if repeated else codes[at])
        times = len(repeated[0]) // len(block) if repeated else 1
        if any(one.recipient != other.sender for one, other in pairwise(block + block[:1])):
            block, times = block[:1], 1
        if block[0].sender != previous:
            text += f"{'; ' if text else ''}{short(block[0].sender)}"
        steps = arrow.join(short(edge.recipient) for edge in block)
        text += arrow + (f"({steps}) x{times}" if times > 1 else steps)
        previous, at, most = block[-1].recipient, at + times * len(block), most - len(block)
    if at < len(codes):
        text += f" ... ({len(codes):,} messages)"
    return text or "(nothing)"


def spine(report: LogReport, arrow: str = " -> ") -> Iterator[str]:
    """A line for each scripted stretch, each of its loops, and each region."""
    found = report.structure
    for is_region, stretches in groupby(found.flow, lambda stretch: isinstance(stretch, Region)):
        codes, notes = "", []
        for stretch in stretches:
            if isinstance(stretch, Region):
                number = found.regions.index(stretch) + 1
                notes.append(f"[region {number}: {names(stretch.agents)}]")
                continue
            codes += stretch.route
            notes += [
                f"loop: {route(report, loop.route, arrow=arrow)} (in "
                f"{percent(loop.runs / found.runs)} of the runs; "
                f"at most {count(loop.most, 'extra round')})"
                for loop in report.loops(stretch)
            ]
        if codes and not is_region:
            yield _layered(report, codes, arrow)
        yield from notes


def _layered(report: LogReport, codes: Route, arrow: str) -> str:
    """As `route`, with the agents that work side by side in brackets."""
    steps = waves(codes, report.log.edges)
    more = f" ... ({len(steps):,} steps)" if len(steps) > _MOST_STEPS else ""
    shown = (f"({names(wave)})" if len(wave) > 1 else names(wave) for wave in steps[:_MOST_STEPS])
    return arrow.join(shown) + more


def place(report: LogReport, region: Region) -> str:
    boundaries = [("after", region.after), ("before", region.before)]
    where = " and ".join(f"{word} {short(agent)}" for word, agent in boundaries if agent)
    if region.hub:
        where = f"around {short(region.hub)}"
    return (
        f"{count(len(region.routes), 'route')}{f' {where}' if where else ''}, with "
        f"{percent(report.structure.message_share(region))} of the messages."
    )


def questions(region: Region) -> list[tuple[str, str]]:
    """What a pod must pass, each with what the log can and cannot say of it."""
    if region.is_one_choice:
        competing = "Probably not: one choice settles each run's route. That is a switch."
    elif region.hub:
        competing = f"Doubtful: all talk goes through {short(region.hub)}, as in calls to tools."
    else:
        competing = "Perhaps: who speaks, and when, changes from run to run."
    informative = "Read some long runs: did a reply change the result?"
    checkable = "Name the check that would reject a wrong answer."
    return list(zip(QUESTIONS, (competing, informative, checkable), strict=True))


def advice(report: LogReport) -> str:
    found = report.structure
    if found.shape is Shape.PIPELINE:
        return "Write it as a pipeline: no stage needs a pod."
    if found.shape is Shape.BRANCH_POINT:
        return "Write the spine as a pipeline. The region earns a pod only with three yeses."
    if len(found.regions) > 1:
        return "Judge each region alone: it is a pod with three yeses, and otherwise plain stages."
    return (
        "No one stage earns a pod. If the log mixes kinds of task, analyse each kind alone. "
        "If the work is open-ended, keep it whole in one stage, with a timeout and a check."
    )
