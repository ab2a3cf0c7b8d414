"""The engines that are timed, each behind the interface of harness/interface.py."""
