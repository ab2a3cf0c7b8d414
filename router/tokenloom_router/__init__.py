"""The router: it validates, tokenizes and dispatches, and holds no state that matters."""
