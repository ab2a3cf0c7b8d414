"""One model over several processes: who is which rank, how they talk, and how they end together."""
