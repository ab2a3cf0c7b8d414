"""What prompts, grammars and parsers share about tools: their checks, and the forms in which models write a call."""
