"""What router, worker and clients share: request types, errors, wire code, the client and the CLI."""
