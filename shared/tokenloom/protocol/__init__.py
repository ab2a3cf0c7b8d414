"""What clients, routers and workers say to each other."""
