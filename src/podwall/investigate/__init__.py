"""Explaining, comparing and re-running past runs, and analysing graphs.

Most functions take a transaction and a run's `History`, and return a `views.View`: JSON data that
the command line and the console both show. Only `fork` writes to the ledger.

    what happened      views, why, effects, transcript, debates, verdicts, traces, pods;
                       `wording` phrases them
    what to do next    advice, offers, forecast
    comparing          diff, bisect
    today's code       replay, replay_call and replay_loop; fork and reuse; deploys
    a graph alone      drawing, with loop_tools; drill, with routes and faults

To predict what a run would do, `forecast`, `reuse` and `faults` feed events to the real core
through `dry_run`, so none of them repeats a rule.
"""
