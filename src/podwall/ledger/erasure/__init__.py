"""Erasing a person's runs and records. `scope` says what must go, and `erase` removes it."""
