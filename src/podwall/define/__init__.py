"""What users write, and how it becomes a graph and the functions that go with it.

`pipeline` calls the user's function once, with a `Builder` as the current one. Each stage, pod or
construct that the function calls checks the types of its `Ref`s, adds a node to that builder, and
returns a new `Ref`. The result is a `Program`: the graph, and the functions and contracts that its
nodes refer to by name.

    Declaring   stage, pipeline, flow, waits, pod, choreography, policies, context
    Building    builder, refs, wiring, functions, program
    Types       annotations, naming, compatibility, ambiguity
    Values      contracts, validation, canonical, envelopes, binary, decimals, numpy_scalars
    Pods        pod_code, positions, wall, exit_contract

A parameter named `who`, `role`, `place` or `consumer` is a phrase for error messages, such as
"stage 'credit_score'".
"""
