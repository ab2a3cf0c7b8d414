"""The network side of moving KV blocks between workers."""
