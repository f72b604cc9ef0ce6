"""The message-log analyser behind `podwall paths`. It needs nothing but its input.

`readers` turn files into a `Log`. `alignment` finds its spine and regions, `structure` gives the
verdict, `report` adds the exact counts, and `terminal`, `page` and `skeleton` present them.

A *route* is a sequence of messages, and a run's *signature* is its whole route. The flow is cut
into *stretches*. A stretch has a *script* if most runs do the same there, and else is a *region*.
The *spine* is the scripts in order. A *stray* is a run that leaves a script.
"""
