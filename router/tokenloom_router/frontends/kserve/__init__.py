"""The KServe v2 gRPC protocol, with the tensors that Triton's clients use for language models."""
