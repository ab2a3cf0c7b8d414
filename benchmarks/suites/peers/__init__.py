"""tokenloom beside other engines on a CPU: the tables of docs/benchmarks.md."""
