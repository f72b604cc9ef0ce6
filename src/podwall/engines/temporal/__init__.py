"""The engine for many hosts. Temporal dispatches each call, and the ledger holds its outcome.

    workflow      turns the plans that come from the ledger into activities and a timer
    transactions  makes those plans, inside the ledger's transactions
    activities    runs attempts in this worker, and waits for those in others
    queues        polls a task queue, and hands plans to its workflows
    backlog       holds back the runs that would only wait, for Temporal or for a limited stage
    connection    connects to the server
    engine        puts them together

A run with calls to make is *held* by one worker, which sees to it that the run has a workflow on a
queue that this worker polls. Any worker on that queue may make the calls. So Temporal keeps nothing
that the ledger cannot give again, and an attempt outlives the activity that began it.

The commit that ends a call also begins the next few, unless a limit or irreversibility stands in
their way, and the same activity goes on with them.

Temporal's timeouts are long, so it does not notice a lost worker soon. The lease does, and removing
the worker wakes every held run as *orphaned*: its holder makes its unstarted calls at once, and
those that follow, until an activity attends to one of them again.
"""
