"""Embedding models through the router, beside sentence-transformers, ONNX Runtime and OpenVINO."""
