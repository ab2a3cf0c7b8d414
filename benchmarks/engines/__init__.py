"""The engines that `scripts/benchmark` times, each behind the same small interface."""
