"""Triton kernels, each beside the function that launches it.

Triton compiles a kernel anew for each alignment of a pointer and each kind of integer that it meets. Arguments that
vary from step to step are exempted with `do_not_specialize`, so that no request waits for the compiler.
"""
