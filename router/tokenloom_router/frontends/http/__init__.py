"""The router's HTTP port: connections, TLS, routing and errors."""
