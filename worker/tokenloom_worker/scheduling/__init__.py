"""Who runs in each step, and in which cache blocks. Plain Python, no tensors."""
