"""Tool calls: how a model is told of tools, how it writes calls, and how those are read and enforced."""
