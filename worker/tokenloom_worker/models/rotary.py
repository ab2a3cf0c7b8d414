"""Rotary position encoding: every spelling of its settings, and the table that the ops read."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import RotarySpec

# From plain frequencies and the settings, to scaled frequencies and the amplitude of cosine and sine.
_Scaling = Callable[[Tensor, Config], tuple[Tensor, float]]


def read_rotary(config: Config, head_size: int, theta: float = 10000.0, fraction: float = 1.0) -> RotarySpec | None:
    """`theta` and `fraction` are the family's defaults, or what its own older keys say."""
    nested = config.section("rope_scaling") or config.section("rope_parameters")
    defaults = {
        "rope_theta": config.section("rope_parameters").get("rope_theta", theta),
        "rope_type": nested.get("type", "default"),
        "original_max_position_embeddings": config.values.get("max_position_embeddings"),
    }
    settings = Config(defaults | config.values | Config(nested).values)
    scaling = _SCALINGS.get(str(settings.values.get("rope_type")))
    if scaling is None:
        raise settings.error("rope_type", f"one of {', '.join(_SCALINGS)}")
    size = int(head_size * settings.number("partial_rotary_factor", fraction))
    if size % 2 or size > head_size:
        raise settings.error("partial_rotary_factor", f"such that an even part of the head size, {head_size}, rotates")
    if size == 0:
        return None
    # In float32, as models were trained: at long positions the rounding of a frequency shows.
    plain = 1.0 / settings.number("rope_theta") ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies, amplitude = scaling(plain, settings)
    return RotarySpec(tuple(frequencies.tolist()), amplitude)


def rotary_table(spec: RotarySpec, positions: int) -> Tensor:  # [positions, size]
    table, frequencies = torch.empty(positions, spec.size), torch.tensor(spec.frequencies)
    for rows in torch.arange(positions).split(4096):  # the temporaries are several times the size of their result
        # Through float64, so that no entry depends on the table's length or on how threads divided it.
        angles = torch.outer(rows.float(), frequencies).double()
        table[rows] = (torch.cat([angles.cos(), angles.sin()], dim=1) * spec.amplitude).float()
    return table


def _llama3(plain: Tensor, settings: Config) -> tuple[Tensor, float]:
    turns = settings.count("original_max_position_embeddings") * plain / (2 * math.pi)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    return torch.lerp(plain / settings.number("factor"), plain, ((turns - low) / (high - low)).clamp(0, 1)), 1.0


def _yarn(plain: Tensor, settings: Config) -> tuple[Tensor, float]:
    factor, size = settings.number("factor"), 2 * len(plain)
    trained, theta = settings.count("original_max_position_embeddings"), settings.number("rope_theta")

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    stretched = ((torch.arange(len(plain)) - low) / max(high - low, 1e-3)).clamp(0, 1)
    own, overall = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    amplitude = settings.number("attention_factor", gain(own) / gain(overall) if own and overall else gain(1))
    return torch.lerp(plain, plain / factor, stretched), amplitude


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda plain, _: (plain, 1.0),
    "linear": lambda plain, settings: (plain / settings.number("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
