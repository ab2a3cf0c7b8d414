"""An architecture with no family runs as its transformers module, on our paged attention and batching."""
