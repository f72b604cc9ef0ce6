"""The rules of a run, as pure functions of plain data.

Theory of operation
===================

A pipeline is a graph (`graph`). A run is a list of events (`events`), and its state (`state`) is
what they add up to. `decide.decide` takes the next event, updates the state, and returns commands
(`commands`), such as "call this stage". An engine carries a command out and reports the outcome as
the next event. `admission.refusal` says whether an event may be appended at all. Nothing here reads
a clock, draws a random number or does I/O, so every process that folds the same events has the same
state, and a worker resumes a run by folding it.

A *block* is a list of nodes, and a *frame* is one opening of a block: the whole pipeline, an arm,
an item or an iteration. A *step* is one node in one frame. A step gets things done through a *job*,
which lasts over retries and crashes. Each try of a job is a *call*, and a call that a worker has
started is an *attempt*, named by a *token*. A node that has blocks is a *construct*.

The states of a step
--------------------

    state       recorded as                 on                       it goes to
    ----------  --------------------------  -----------------------  ---------------------------
    pending     step.missing > 0            its last input arrives   issued, or waiting
    issued      job.call, without a token   AttemptStarted           running
                                            CallMade, as a whole     suspended: see the
                                            attempt                  orchestrator's construct
    running     job.token                   Sealed                   done
                                            AttemptFailed            backoff, or else failed;
                                                                     in doubt if irreversible
                                            AttemptFailed, if fatal  failed, at once
                                            Crashed, Interrupted     issued, using no attempt;
                                                                     in doubt if irreversible
                                            the fifth Crashed        failed
                                            Overran                  running, with the run stuck;
                                                                     a crash now uses an attempt
    backoff     job, without a call         TimerFired               issued
    waiting     state.waits                 Answered, Signalled      issued, to check the value
                                            TimerFired               issued for its default, or
                                                                     else failed
    in doubt    state.blockers              Resolved                 issued for the given result,
                                                                     or else failed
    failed      step.failure                                         its next fallback begins, or
                                                                     else its saga halts
    done        step.result

`frames` begins steps, and `reports` and `requests` handle the events. A retry is decided in
`reports.attempt_failed`, which rules out fatal errors and doubt, and then asks `jobs.retry` whether
an attempt is left, and when. `failures` says what follows the last one.

The states of a saga
--------------------

A saga is what fails and is undone together: the run, the body of a `recover`, or one subcall of an
orchestrator (`saga`).

    state      recorded as                  on                         it goes to
    ---------  ---------------------------  -------------------------  -------------------------
    forward    not saga.halted              its last frame closes      completed
                                            a step fails for good,     stopping
                                            CancelRequested
    stopping   halted, with `live` steps    the last of them ends      undoing; stuck if an
                                                                       irreversible step landed
    undoing    halted, with `effects`       Compensated                undoing the next, or undone
                                            a compensation gives up    stuck
    stuck      state.blockers               RetryRequested             undoing again; forward, if
                                                                       nothing has been undone
                                            Resolved                   undoing; around the effect,
                                                                       if it is kept
    undone     saga.is_undone                                          the run ends, or its
                                                                       construct goes on

Invariants
----------

1. A step has at most one job, and only the job's current token may report on it. `jobs.end_call`
   clears the token, and `admission` refuses every report with another. So a worker that was taken
   for dead cannot overwrite what its successor did. That worker asks `admission` in
   `Attempt.finish`, drops its result, and pages the owner if the stage may have had an effect.
   An attempt that is a single `CallMade` has its call's id for a token, which also serves once.
2. A start is in the ledger before its function is called. So after a crash the run knows which
   stages may have had an effect, and compensates each, even one that gave no result. Only an
   orchestrator's function, which has no effects, may go on without one.
3. A sealed step is never issued again, and neither is one that was undone: its idempotency key is
   spent.
4. A halted saga starts nothing, and undoes nothing until all its steps have ended. So no
   compensation overlaps the effect that it undoes.
5. An irreversible stage is started at most once. Where its outcome is unknown, only a person can
   say, so the run is stuck before any fallback or compensation.
6. Events and commands name payloads by digest and never hold them, and an event names at most one.
   So a fold is cheap, and `prune` can tell which payloads are needed.
7. What `decide` makes of a stored history never changes, since old runs are folded by today's
   code. New behaviour comes with new events or a new kind of node, under a new `events.RULES`.
8. A run in a queue or a sequence issues a job only while it has a place, unless the job settles an
   effect (`queueing`). So no engine has to know of queues.
9. The cost of an event depends on the steps that it touches, and not on the size of the run.
"""
