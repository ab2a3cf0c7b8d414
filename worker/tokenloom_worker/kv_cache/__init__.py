"""Which blocks of the KV cache hold whose keys and values. It is bookkeeping, and holds no tensors."""
