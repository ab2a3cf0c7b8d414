"""tokenloom's benchmarks. `python -m benchmarks --help` lists them, and docs/reference/benchmarks.md has the method."""
