"""The worker's process and its gRPC services, around the thread that steps the engine."""
