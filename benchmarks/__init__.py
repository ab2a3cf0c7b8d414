"""tokenloom's benchmarks. `python -m benchmarks --help` lists them, and docs/benchmarks.md has the method."""
