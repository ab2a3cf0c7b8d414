"""The ops as C++ kernels, and what else is particular to a CPU."""
