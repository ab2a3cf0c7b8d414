"""A GGUF model, presented as the checkpoint that llama.cpp converted it from: config, tokenizer and tensors."""
