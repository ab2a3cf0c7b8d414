"""From a JSON Schema to a grammar, and the check of an answer for what that grammar cannot enforce."""
