"""What a call waits for before it starts: concurrency, rates, threads and suspects."""
