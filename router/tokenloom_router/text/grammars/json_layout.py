"""How constrained JSON is laid out, as llguidance's options."""

# Unbounded white space lets a model write nothing else until it runs out of tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
