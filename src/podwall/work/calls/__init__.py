"""Carrying out one call: check the inputs, call the function, check and seal its result."""
