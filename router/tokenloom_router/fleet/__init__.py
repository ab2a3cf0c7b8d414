"""The workers: discovery, connections, choice among them, admission and the queue."""
