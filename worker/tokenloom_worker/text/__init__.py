"""From a checkpoint's text files to the data that a router tokenizes with. Needs no tokenizer library."""
