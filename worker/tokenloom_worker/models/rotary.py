"""Rotary position encoding: every spelling of its settings, and every kind of scaling."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.models.config import MOST, Config
from tokenloom_worker.models.spec import ModelSpec, RotarySpec, Stretch

_TRAINED = "original_max_position_embeddings"
# The keys that rotary settings may have. Any other would be ignored, and so is refused.
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "max_position_embeddings", _TRAINED}
_COMMON_KEYS |= {"mrope_section", "mrope_interleaved"}  # they only concern the positions of images
_OWN_KEYS = {
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "attn_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow"}
    | {"truncate", "finetuned"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor"},
    "divisors": {"divisors"},
}
_NEUTRAL = {"factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True}
_Scaling = Callable[[Tensor, Config], RotarySpec]  # from the plain frequencies and the settings


def read_rotary(config: Config, head_size: int, theta: float = 10000.0, fraction: float = 1.0) -> RotarySpec | None:
    """`theta` and `fraction` are the family's defaults, or what its own older keys say."""
    nested = config.section("rope_scaling") or config.section("rope_parameters")
    defaults = {
        "rope_theta": config.section("rope_parameters").get("rope_theta", theta),
        "rope_type": "default",
        _TRAINED: config.values.get("max_position_embeddings"),
    }
    if any(isinstance(value, dict) for value in nested.values()):
        raise StartupError(
            f"config.json has rotary settings for each of {', '.join(nested)}; this family takes one set"
        )
    outer = {_TRAINED: config.values[_TRAINED]} if _TRAINED in config else {}  # the one key that wins from there
    settings = Config(defaults | config.values | Config(nested).aliased(rope_type="type").values | outer)
    scaling = _SCALINGS.get(str(settings.values.get("rope_type")))
    if scaling is None:
        raise settings.error("rope_type", f"one of {', '.join(_SCALINGS)}")
    if unread := unread_rotary_keys({"rope_type": settings.values["rope_type"]} | Config(nested).values):
        raise config.unread({key: nested[key] for key in unread})
    size = (
        head_size if scaling is _proportional else int(head_size * settings.number("partial_rotary_factor", fraction))
    )
    if size % 2 or size > head_size:
        raise settings.error("partial_rotary_factor", f"such that an even part of the head size, {head_size}, rotates")
    if size == 0:
        return None
    # In float32, as models were trained: at long positions the rounding of a frequency shows.
    # Python takes the powers, since torch's differ by CPU, and the frequencies are part of the fingerprint.
    base, exponents = settings.number("rope_theta"), torch.arange(0, size, 2, dtype=torch.float32) / size
    plain = 1.0 / torch.tensor([base**exponent for exponent in exponents.tolist()])
    with contextlib.suppress(ArithmeticError, ValueError):
        rotary = scaling(plain, settings)
        if all(map(math.isfinite, rotary.frequencies)):
            return replace(rotary, reach=min(rotary.reach, MOST))
    raise StartupError(
        f"rope_theta {settings.values['rope_theta']} and the scaling {nested} in config.json give no rotation"
    )


def with_rotary_by_window(spec: ModelSpec, config: Config, full_theta: float, window_theta: float) -> ModelSpec:
    """For a family whose layers with a window have settings of their own. `rope_scaling` concerns only the others."""

    def read(layer_type: str, theta: float, scaling: dict[str, Any]) -> RotarySpec | None:
        own = {"rope_theta": theta} | config.within("rope_parameters").section(layer_type) | scaling
        settings = Config({"rope_parameters": own, "max_position_embeddings": spec.max_positions})
        return read_rotary(settings, spec.attention.head_size)

    if config.section("rope_parameters").keys() - {"full_attention", "sliding_attention"}:
        raise config.error("rope_parameters", "an object with full_attention and sliding_attention")
    spec = replace(spec, rotary=read("full_attention", full_theta, config.section("rope_scaling")))
    local = replace(spec.usual_layer, rotary=read("sliding_attention", window_theta, {}))
    if local.rotary and local.rotary.stretch:  # a request has one rope length
        raise config.error("rope_parameters", "free of dynamic and longrope scaling in the layers with a window")
    sliding = [index for index, window in enumerate(spec.attention.windows or ()) if window]
    return replace(spec, other_layers=dict.fromkeys(sliding, local))


def unread_rotary_keys(settings: Mapping[str, Any]) -> list[str]:
    """Those that ask for more than their type of scaling does."""
    known = _COMMON_KEYS | _OWN_KEYS.get(str(settings.get("rope_type")), set())
    return [key for key, value in settings.items() if key not in known and value not in (None, _NEUTRAL.get(key))]


def yarn_amplitude(settings: Config, factor: float) -> float:
    """`attention_factor` is the amplitude itself, and `attn_factor` multiplies the usual one."""

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if "attention_factor" in settings:
        return settings.number("attention_factor")
    own, overall = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    if not (own and overall) and (overall or own not in (0, 1)):  # implementations disagree about one alone
        raise settings.error("mscale" if overall else "mscale_all_dim", "above 0, as the other of the two is")
    return (gain(own) / gain(overall) if overall else gain(1)) * settings.number("attn_factor", 1)


def _listed(frequencies: Tensor) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


def _blend(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """`torch.lerp` rounds differently where a CPU fuses its product and sum."""
    return start * (1 - weight) + end * weight


def _linear(plain: Tensor, settings: Config) -> RotarySpec:
    factor, trained = settings.number("factor"), settings.count(_TRAINED, 1)
    return RotarySpec(
        _listed(plain / factor), reach=settings.count("max_sequence_length", max(int(trained * factor), 1))
    )


def _llama3(plain: Tensor, settings: Config) -> RotarySpec:
    turns = settings.count(_TRAINED) * plain / (2 * math.pi)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return RotarySpec(_listed(_blend(plain / settings.number("factor"), plain, kept)))


def _yarn(plain: Tensor, settings: Config) -> RotarySpec:
    trained, theta, size = settings.count(_TRAINED), settings.number("rope_theta"), 2 * len(plain)
    factor = settings.number("factor", settings.count("max_position_embeddings", trained) / trained)

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

    low, high = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    stretched = ((torch.arange(len(plain)) - low) / max(high - low, 1e-3)).clamp(0, 1)
    amplitude = yarn_amplitude(settings, factor)
    return RotarySpec(_listed(_blend(plain, plain / factor, stretched)), amplitude, reach=int(trained * factor))


def _dynamic(plain: Tensor, settings: Config) -> RotarySpec:
    trained, factor = settings.count("max_position_embeddings"), settings.number("factor")
    return RotarySpec(_listed(plain), stretch=Stretch(trained, "gradual", factor), reach=int(trained * factor))


def _longrope(plain: Tensor, settings: Config) -> RotarySpec:
    trained = settings.count(_TRAINED)
    short, long = (plain / torch.tensor(settings.numbers(key, len(plain))) for key in ("short_factor", "long_factor"))
    factor = max(settings.number("factor", settings.count("max_position_embeddings") / trained), 1)
    amplitude = settings.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(trained, 2))))
    return RotarySpec(_listed(short), amplitude, stretch=Stretch(trained, "switch", frequencies=_listed(long)))


def _proportional(plain: Tensor, settings: Config) -> RotarySpec:
    turning = torch.arange(len(plain)) < int(settings.number("partial_rotary_factor", 1) * len(plain))
    return RotarySpec(_listed(plain * turning / settings.number("factor", 1)))


def _divided(plain: Tensor, settings: Config) -> RotarySpec:
    """How a GGUF file has Llama 3's scaling, and proportional rotation."""
    return RotarySpec(_listed(plain / torch.tensor(settings.numbers("divisors", len(plain)))))


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda plain, _: RotarySpec(_listed(plain)),
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divisors": _divided,
}
