"""The worker: it owns a model and its KV cache, and turns token ids into token ids."""
