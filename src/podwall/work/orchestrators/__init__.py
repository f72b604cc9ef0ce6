"""Running an orchestrator's function, so that the same outcomes always lead to the same calls.

loop        an event loop with no clock and no I/O, which runs until everything waits
execution   one living run of the function on such a loop
replay      holding an execution against the ledger's record of its calls
attempt     one attempt: catch up, and report what is new

An agent loop's function is an agent, which does I/O between its calls. So it has two of its own:

agent          one living run of the agent, whose calls are matched with the record by their keys
agent_attempt  the attempts of the loop, and of the steps whose code is inside the agent
"""
