"""The benchmarks of one worker. Each has a `main`, which benchmarks/__main__.py lists."""
