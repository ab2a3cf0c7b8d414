"""tokenloom beside other engines on a CPU: the tables of benchmarks/results/README.md."""
