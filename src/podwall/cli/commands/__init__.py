"""The commands, grouped as in `podwall --help`, each with its module and its line there.

The module has a function of the command's name (`dead_letters` for `dead-letters`), sync or async,
which may return an exit code. A `typer.Typer` of that name is a command with subcommands.
Only the module of the command that was typed is imported.
"""

GROUPS: dict[str, dict[str, tuple[str, str]]] = {
    "Build a pipeline": {
        "new": ("new", "Copy an example into a folder of your own."),
        "graph": ("graph", "Draw a pipeline, as text or Mermaid."),
        "drill": ("drill", "Show what every failure would leave behind, calling no stage."),
        "paths": ("paths", "Tell from message logs whether agents already form a pipeline."),
    },
    "Run it": {
        "run": ("run", "Run a pipeline on one input, or on each row of a file."),
        "worker": ("worker", "Resume and serve the unfinished runs of an app's pipelines."),
        "serve": ("console", "Be a worker with the console and a JSON API."),
        "publish": ("publish", "Publish an event to its subscribers."),
    },
    "See what is going on": {
        "runs": ("show", "List runs."),
        "show": ("show", "Show a run's outcome, versions and events."),
        "inbox": ("inbox", "List the questions and pages that wait for a person."),
        "queues": ("queues", "Show how many runs are active and queued in each queue."),
        "schedules": ("queues", "Show the schedules, or pause, resume or run one."),
        "trace": ("trace", "Draw what became of each event of a correlation."),
        "pods": ("pods", "Show how often each pod is rejected, and what it costs."),
        "costs": ("costs", "Show what model calls have cost, in tokens and dollars."),
        "console": ("console", "Show the ledger in a browser, and take answers there."),
    },
    "Act on what waits or is stuck": {
        "answer": ("requests", "Answer a question of the inbox."),
        "signal": ("requests", "Give a run the signal that it waits for."),
        "cancel": ("requests", "Stop a run, and have its effects undone."),
        "retry": ("requests", "Send a stuck run on, once its cause is fixed."),
        "resolve": ("requests", "Record what a person found out about a stuck stage."),
        "breakers": ("breakers", "Show the circuit breakers, or reset one."),
        "dead-letters": ("dead_letters", "List the deliveries that failed, or deliver them again."),
    },
    "Debug a run": {
        "why": ("why", "Explain a run: its cause, its effects, and what to type next."),
        "diff": ("diff", "Compare two runs or two versions, by field."),
        "replay": ("replay", "Run today's code on past runs' inputs, and compare."),
        "bisect": ("bisect", "Find the first version of a run at which a check turns bad."),
        "fork": ("fork", "Start a new run from a stage of an old one."),
    },
    "Deploy, and look after the ledger": {
        "check": ("check", "Tell whether new code fits the ledger's runs and contracts."),
        "contracts": ("contracts", "Push, pull or check contracts' schemas in Unity Catalog."),
        "users": ("users", "List, add or remove the people who may use the console."),
        "verify": ("upkeep", "Check that no history has been changed or lost."),
        "prune": ("upkeep", "Remove old runs that have ended."),
        "erase": ("erase", "Remove a person's runs and records, and every copy of them."),
        "export": ("export", "Append the ledger's history to Delta Lake tables."),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
