"""Each kind of layer beside llama.cpp."""
