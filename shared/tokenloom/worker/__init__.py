"""The protocol between router and worker."""
