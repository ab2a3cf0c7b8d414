"""Speculative decoding: a policy that decides how many tokens to draft, and the proposers that draft them."""
