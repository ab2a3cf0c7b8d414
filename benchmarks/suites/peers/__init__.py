"""tokenloom beside other engines on a CPU: the tables of docs/reference/benchmarks.md."""
