"""Queues and sequences, which are one mechanism: a run has a *place*, and must be admitted.

Each gated run has a row in `places`, which follows its status in the same commit:

    state    means                                           it goes to
    -------  ----------------------------------------------  --------------------------------
    behind   an earlier run of its sequence has not ended    ready, when the last of them ends
    ready    it is queued, and only its queue is full        active, when it is admitted
    active   it has one of its queue's places                idle, when it waits or is stuck
    idle     it needs no place now, and keeps its turn       ready, when it wakes
    ended    the row stays only for its sequence's history

A queue's ready runs are in *lanes*, one for each priority and value of `fair_by`. The lane with the
best priority and the oldest ticket gives its first run, and then draws a new ticket. Tickets and
positions come from the queue's counter and turns from the sequence, under their locks, so no clock
decides an order. Every choice is an index seek, however many runs are queued.

Locks are taken in this order: correlation, sequence, queue. `gate` then locks the run that it
admits. On PostgreSQL that can meet a request for the same run, and one of the two commits is
tried again.
"""
