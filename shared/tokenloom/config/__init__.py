"""The servers' options, a file for each owner. They are here because `serve` takes the router's and the worker's."""
