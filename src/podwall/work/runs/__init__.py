"""Acting on whole runs: starting, claiming and awaiting them, and requests from outside."""
