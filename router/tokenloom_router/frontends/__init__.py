"""Protocols that clients speak. Each only translates to and from one `Request`."""
