"""Random pipelines, drawn through the public API with every construct nested in every other."""

from itertools import count
from typing import Any, Literal

from podwall import (
    Ref,
    Retry,
    ask,
    branch,
    each,
    pick,
    pipeline,
    recover,
    repeat,
    stage,
    switch,
    wait_for,
)
from podwall.define.pipeline import program_of


def work(first: Any = None, second: Any = None) -> Any: ...
def undo(result): ...
def holds(value: Any) -> bool: ...
def colour(value: Any) -> Literal["red", "green", "blue"]: ...


PLAIN = [
    stage(work, name="plain"),
    stage(work, name="eager", retry=Retry(2, delay=0)),
    stage(work, name="patient", retry=Retry(3, delay=1)),
]
COMPENSABLE = [
    stage(work, name="hold", compensate=undo, compensate_retry=Retry(1)),
    stage(work, name="book", compensate=undo, retry=Retry(2), compensate_retry=Retry(2)),
]
IRREVERSIBLE = [stage(work, name="pay", irreversible=True)]


def random_graph(rng):
    return program_of(_Drawing(rng).pipeline(depth=rng.randint(1, 3))).outline


class _Drawing:
    def __init__(self, rng):
        self.rng = rng
        self.stages = PLAIN + COMPENSABLE * rng.randint(1, 3) + IRREVERSIBLE * rng.choice([0, 1, 4])
        self.numbers = count()
        self.inner = []  # Refs of closed blocks, which only `after` may name

    def pipeline(self, depth):
        def draw(given: Ref[Any]) -> Ref[Any]:
            return self.block([given], depth)

        outer, self.inner = self.inner, []
        drawn = pipeline(name=f"p{next(self.numbers)}")(draw)
        self.inner = outer
        return drawn

    def block(self, visible, depth):
        rng, refs = self.rng, list(visible)
        kinds = [self.stage] * 5 + [self.ask, self.wait]
        if depth:
            kinds += [self.branch, self.switch, self.each, self.repeat, self.nested]
            kinds += [self.recover] * 2
        outer, self.inner = self.inner, []
        for _ in range(rng.randint(0, 3) if len(visible) > 1 else rng.randint(2, 5)):
            refs.append(_untyped(rng.choice(kinds)(refs, depth - 1)))
        self.closed = self.inner + refs[len(visible) :]
        self.inner = outer
        return refs[-1] if rng.random() < 0.7 else self.value(refs)

    def arm(self, refs, depth, made):
        def draw(*arguments):
            result = self.block([*refs, *map(_untyped, arguments)], depth)
            made.extend(self.closed)
            return result

        return draw

    def value(self, refs):
        ref, luck = self.rng.choice(refs), self.rng.random()
        if luck < 0.1:
            return _untyped(Ref.of([1, 2]))
        return pick(ref, lambda p: p.part) if luck < 0.2 and ref._source.node else ref

    def earlier(self, refs):
        return [self.rng.choice(refs + self.inner)] if self.rng.random() < 0.3 else []

    def stage(self, refs, _):
        rng = self.rng
        chosen = first = rng.choice(self.stages)
        for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 3])):
            luck = rng.random()
            if luck < 0.6:
                chosen = chosen.or_use(rng.choice(self.stages))
            elif luck < 0.8 and first in PLAIN:
                chosen = chosen.or_cached(max_age=60)
            else:
                chosen = chosen.or_ask("desk", timeout=rng.choice([None, 5]))
        if rng.random() < 0.15:
            chosen = chosen.or_skip()
        inputs = [self.value(refs) for _ in range(rng.randint(0, 2))]
        return chosen.after(*self.earlier(refs))(*inputs)

    def ask(self, refs, _):
        options = self.rng.choice([{}, {"timeout": 5}, {"timeout": 5, "default": 0}])
        return PLAIN[0](ask("desk", "Well?", self.value(refs), answer=int, **options))

    def wait(self, refs, _):
        name, timeout = self.rng.choice(["go", "stop"]), self.rng.choice([None, 0, 5])
        return wait_for(name, int, timeout=timeout, after=self.earlier(refs))

    def branch(self, refs, depth):
        made = []
        arm = self.arm(refs, depth, made)
        otherwise = self.rng.choice([arm, None])
        return self.leaving(branch(holds, self.value(refs), then=arm, otherwise=otherwise), made)

    def switch(self, refs, depth):
        made = []
        arm = self.arm(refs, depth, made)
        cases = {"red": arm, "green": arm}
        return self.leaving(switch(colour, self.value(refs), cases, otherwise=arm), made)

    def each(self, refs, depth):
        made = []
        body, width = self.arm(refs, depth, made), self.rng.choice([1, 2, 16])
        return self.leaving(each(self.value(refs), body, concurrency=width), made)

    def repeat(self, refs, depth):
        made = []
        bounds = {"at_most": self.rng.randint(1, 3), "on_limit": self.rng.choice(["fail", "last"])}
        body = self.arm(refs, depth, made)
        return self.leaving(repeat(self.value(refs), body, until=holds, **bounds), made)

    def recover(self, refs, depth):
        made = []
        arm = self.arm(refs, depth, made)
        return self.leaving(recover(arm, otherwise=arm), made)

    def nested(self, refs, depth):
        return self.pipeline(depth).after(*self.earlier(refs))(self.value(refs))

    def leaving(self, result, made):
        self.inner += made
        return result


def _untyped(ref):
    """Only the shape matters here, so anything may be wired to anything."""
    return Ref(ref._source, Any, ref._producer, ref._block)
