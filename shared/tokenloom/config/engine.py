"""All of an engine's options, which a command line gives and start-up hands out."""

from dataclasses import dataclass

from tokenloom.config.adapters import AdapterOptions
from tokenloom.config.device import DeviceOptions, ParallelOptions
from tokenloom.config.images import ImageOptions
from tokenloom.config.kv_cache import KVCacheOptions
from tokenloom.config.model import ModelOptions, TextOptions
from tokenloom.config.scheduling import SchedulerOptions, SpeculationOptions, StepLoopOptions
from tokenloom.config.weights import QuantizationOptions, WeightCacheOptions


@dataclass(frozen=True)
class EngineOptions(
    ModelOptions,
    TextOptions,
    DeviceOptions,
    ParallelOptions,
    WeightCacheOptions,
    QuantizationOptions,
    KVCacheOptions,
    AdapterOptions,
    SchedulerOptions,
    SpeculationOptions,
    StepLoopOptions,
    ImageOptions,
):
    """It only joins the groups. Start-up and the memory plan take it whole; other code asks for its own group."""
