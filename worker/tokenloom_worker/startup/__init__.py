"""From options to a running engine, on every rank."""
