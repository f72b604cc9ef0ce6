"""Running an orchestrator's function, so that the same outcomes always lead to the same calls.

loop        an event loop with no clock and no I/O, which runs until everything waits
execution   one living run of the function on such a loop
replay      holding an execution against the ledger's record of its calls
attempt     one attempt: catch up, and report what is new
"""
