"""Benchmarks of routers and workers as a fleet: faults, routing, relaying and overload."""
