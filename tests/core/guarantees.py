"""The guarantees, checked against a record of effects that is kept apart from the core's own."""

from podwall.core import events
from podwall.core.commands import Call, Note, Task
from podwall.core.events import Finding
from podwall.core.graph import INPUT, OTHERWISE, NodeKind
from podwall.core.values import Status


class Guarantees:
    def __init__(self, state):
        self.state = state
        self.call_ids = set()
        self.inputs = {}  # of the latest call, by step and task
        self.sealed = {}  # versions by step
        self.described = {}  # versions of the failures of recovers
        self.choices = {}
        self.owed = []  # compensable steps that were entered and not undone, by their last ending
        self.undoing = set()
        self.undone = set()
        self.entered_once = set()  # irreversible steps
        self.in_doubt = set()
        self.landed = set()  # irreversible steps that are known to have happened
        self.questions = set()
        self.pages = set()
        self.kept = set()
        self.status = Status.RUNNING

    def see_event(self, event, call):
        match event:
            case events.Sealed() if call.task is Task.DESCRIBE:
                assert self.described.setdefault(call.step, event.version) == event.version
            case events.Sealed():
                assert self.sealed.setdefault(call.step, event.version) == event.version
                if call.node.irreversible:
                    self.landed.add(call.step)
            case events.Chose():
                self.choices.setdefault(call.step, []).append(event.arm)
            case events.Counted():
                self.choices[call.step] = event.items
            case events.Compensated():
                self._see_undone(call.step)
            case events.Resolved(finding=Finding.KEEP):
                assert event.step in {*self.owed, *self.landed}, "an effect in doubt is kept"
                self.owed = [step for step in self.owed if step != event.step]
                self.landed.discard(event.step)
                self.kept.add(event.step)
            case events.Resolved() if event.step in self.owed:
                self._see_undone(event.step)
            case events.Resolved():
                self.in_doubt.discard(event.step)
                if event.finding is Finding.RESULT:
                    self.landed.add(event.step)
                elif event.step in self.landed:
                    self.landed.remove(event.step)
                    self.undone.add(event.step)
        entered = isinstance(event, events.Report) and getattr(event, "called", True)
        if entered and call and call.task is Task.STAGE:
            self._see_entered(call, event)

    def _see_entered(self, call, ending):
        if call.node.compensation:
            self.owed = [*(step for step in self.owed if step != call.step), call.step]
        if call.node.irreversible:
            assert call.step not in self.entered_once
            self.entered_once.add(call.step)
            if not isinstance(ending, events.Sealed) and not getattr(ending, "fatal", False):
                self.in_doubt.add(call.step)

    def _see_undone(self, step):
        self.owed.remove(step)
        self.undone.add(step)

    def see_interrupt(self, call):
        assert call.task is not Task.COMPENSATE, "a compensation is cancelled"
        assert not (call.node.irreversible and call.task is Task.STAGE)

    def see_commands(self, commands, live):
        for command in commands:
            if isinstance(command, Note):
                self._see_note(command.event)
            elif isinstance(command, Call):
                assert command.id not in self.call_ids
                self.call_ids.add(command.id)
                if command.id in live:
                    self._check_call(command, [c for c in live.values() if c is not command])
        self._check_visible(live)

    def _see_note(self, note):
        match note:
            case events.StatusChanged():
                self.status = note.status
            case events.Asked():
                assert note.step not in self.questions
                self.questions.add(note.step)
                self.inputs[note.step, Task.ACCEPT] = note.about
            case events.QuestionClosed():
                self.questions.remove(note.step)
            case events.Paged():
                self.pages.add(note.cause)
            case events.PageCleared():
                self.pages.discard(note.cause)

    def _sagas(self, step):
        return self.state.steps[step].frame.saga.lineage

    def _within(self, saga, steps):
        return [step for step in steps if saga in self._sagas(step)]

    def _check_call(self, call, others):
        step = call.step
        assert step not in [other.step for other in others], "two attempts overlap"
        assert step not in self.kept, "a kept effect is undone, or made again"
        self.inputs[step, call.task] = call.inputs
        halted = next((saga for saga in self._sagas(step) if saga.halted), None)
        if call.task is Task.COMPENSATE:
            self._check_compensation(call, others, halted)
            return
        recording_a_finding = call.task is Task.ACCEPT and call.node.irreversible
        assert halted is None or recording_a_finding, "something starts in a halted saga"
        assert step not in self.sealed, "it runs after it is sealed"
        assert step not in self.undone, "it runs after it is undone"
        if not recording_a_finding:
            spoilt = {self.sealed[done] for done in self.undone if done in self.sealed}
            assert not spoilt & {value.version for value in call.inputs}, "its input is undone"
        if call.task is Task.STAGE:
            assert step not in self.entered_once, "an irreversible stage starts twice"
            rivals = self._options_of(step) - {step}
            assert not rivals & {*self.owed, *self.in_doubt}, "a fallback overlaps an effect"

    def _options_of(self, step):
        own = self.state.steps[step]
        node = (own.primary or own).node
        return {name + own.frame.suffix for name in (node.id, *node.fallbacks)}

    def _check_compensation(self, call, others, halted):
        step = call.step
        assert step in self.owed, "it is undone twice, or was never called"
        assert (call.subject and call.subject.version) == self.sealed.get(step)
        if self.state.jobs[step].then is not None:  # it clears the way for a fallback
            assert step not in self.sealed
            return
        assert halted is not None
        if step in self.undoing:  # a further attempt, perhaps in a wider saga by now
            return
        self.undoing.add(step)
        assert self._within(halted, self.owed)[-1] == step, "it is not the latest to end"
        assert not self._within(halted, [other.step for other in others]), "it does not run alone"
        assert not self._within(halted, self.questions | self.in_doubt | self.landed)

    def _check_visible(self, live):
        """A run is at work, or its status and the inbox say what it lacks."""
        state = self.state
        assert self.status is state.status
        assert self.questions == {s.id for s in state.waits.values() if s.node.kind is NodeKind.ASK}
        assert self.in_doubt <= state.blockers.keys()
        stuck = {page.removeprefix("stuck:") for page in self.pages if page.startswith("stuck:")}
        assert stuck == state.blockers.keys()
        if state.status is Status.WAITING:
            assert state.waits
            assert not live
        elif state.status is Status.STUCK:
            assert state.error
            assert self.pages
        elif state.status is Status.QUEUED:
            assert state.jobs.keys() <= state.overrun
            assert not state.saga.halted
        elif not state.ended:
            assert live or state.timers
        else:
            assert not (live or state.timers or state.waits or state.blockers)

    def check_ending(self):
        state = self.state
        assert not self.in_doubt
        assert self.pages == ({"failed"} if state.status is Status.FAILED else set())
        assert (state.error is not None) == (state.status is Status.FAILED)
        if state.status is not Status.COMPLETED:
            assert not self.owed, "an ended run leaves effects behind"
            assert not self.landed, "an ended run hides an irreversible effect"
            return
        served = set()
        output = self._evaluate(state.graph.root, {INPUT: (0, None, ())}, "", served)
        assert _place(state.output) == output
        assert {*self.owed, *self.landed} <= served, "an effect stands that is no part of the run"
        assert not served & self.undone, "a completed run rests on what was undone"

    def _evaluate(self, block, outer, suffix, served, argument=None):
        """A plain interpreter, which follows the recorded choices to the value of a block."""
        known = outer | ({block.argument: argument} if argument else {})
        for node in map(self.state.graph.nodes.get, block.nodes):
            inputs = [_resolve(source, known) for source in node.inputs]
            known[node.id] = self._evaluate_node(node, inputs, known, suffix, served)
        return _resolve(block.result, known)

    def _evaluate_node(self, node, inputs, known, suffix, served):
        step, blocks = node.id + suffix, {block.label: block for block in node.blocks}

        def inside(label, index=None, argument=None):
            deeper = suffix if index is None else f"{suffix}[{index}]"
            return self._evaluate(blocks[label], known, deeper, served, argument)

        def given(step, task):
            return [_place(value) for value in self.inputs[step, task]]

        match node.kind:
            case NodeKind.SWITCH:
                assert given(step, Task.CHOOSE) == inputs
                [arm] = self.choices[step]
                return inside(arm)
            case NodeKind.RECOVER if step in self.described:
                return inside(OTHERWISE, argument=(self.described[step], None, ()))
            case NodeKind.RECOVER:
                return inside("body")
            case NodeKind.REPEAT:
                [value], verdicts = inputs, self.choices[step]
                assert "true" not in verdicts[:-1]
                assert len(verdicts) <= node.bound
                assert verdicts[-1] == "true" or (node.keep_last and len(verdicts) == node.bound)
                for index in range(len(verdicts)):
                    value = inside("", index, value)
                return value
            case NodeKind.EACH:
                [(version, literal, path)] = inputs
                items = [(version, literal, (*path, i)) for i in range(self.choices[step])]
                results = [inside("", index, item) for index, item in enumerate(items)]
                assert given(step, Task.GATHER) == results
            case NodeKind.STAGE:
                [step] = self._options_of(step) & self.sealed.keys()
                for task in (Task.STAGE, Task.RECALL, Task.ACCEPT):
                    assert (step, task) not in self.inputs or given(step, task) == inputs
        served.add(step)
        return self.sealed[step], None, ()


def _place(value):
    return value.version, value.literal, value.path


def _resolve(source, known):
    version, literal, path = known[source.node] if source.node else (None, source.literal, ())
    return version, literal, path + source.path
