"""Holds tuned kernels to the reference ops, at start-up and in `tokenloom doctor`."""
