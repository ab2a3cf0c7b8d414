"""Wire code of the KServe protocol. No client imports it, since tritonclient defines the same messages."""
