"""The unit of the adapters' pool. It stands alone, since the scheduler hands lines out and may not import torch."""

LINE_BYTES = 64
