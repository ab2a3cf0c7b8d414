"""The workers: connections, choice among them, and admission."""
