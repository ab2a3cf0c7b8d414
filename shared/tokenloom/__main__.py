"""Lets `python -m tokenloom` stand for the `tokenloom` command."""

from tokenloom.cli.main import main

main()
