"""How much memory adapters get. The planner and a starting worker decide alike, here."""

from tokenloom.config.adapters import AdapterOptions

_LEAST = 256 << 20


def device_bytes(options: AdapterOptions, weight_bytes: int) -> int:
    """On a rank that holds so many weights. All ranks then take the least."""
    return options.adapter_memory or max(weight_bytes // 5, _LEAST)


def host_bytes(options: AdapterOptions, weight_bytes: int, ranks: int) -> int:
    """On rank 0, which reads them for all."""
    return options.adapter_host_memory or 2 * ranks * device_bytes(options, weight_bytes)
