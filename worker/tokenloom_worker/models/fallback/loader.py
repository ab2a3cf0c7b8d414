"""Loads a transformers module, and makes a rank's network of it."""

import contextlib
import copy
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch.overrides import TorchFunctionMode

from tokenloom.errors import StartupError
from tokenloom_worker.models.fallback.architecture import Architecture, failure
from tokenloom_worker.models.fallback.module import ModuleNetwork, UnsupportedError
from tokenloom_worker.models.fallback.quantized import ModuleQuantization
from tokenloom_worker.models.fallback.sharding import divide_module
from tokenloom_worker.models.fallback.trial import check_module
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.weights.leftovers import is_harmless
from tokenloom_worker.weights.stored import checksum, refuse_weights


@contextlib.contextmanager
def in_one_line(architecture: Architecture) -> Iterator[None]:
    """Turns what transformers would print or raise about a model into a refusal."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, UnsupportedError) else failure(error)
        raise architecture.refusal(reason) from None
    finally:
        transformers.logging.set_verbosity(level)


class _WithoutDraws(TorchFunctionMode):
    """Random initial values take most of an outline's time, although it keeps none."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function.__name__.endswith(("normal_", "uniform_")):
            return args[0] if args else (kwargs or {})["tensor"]
        return function(*args, **kwargs or {})


def outline_of(architecture: Architecture, shard: Shard | None = None) -> Any:
    """The module or a rank's part of it, with shapes and no values."""
    with in_one_line(architecture), torch.random.fork_rng(devices=[]), torch.device("meta"), _WithoutDraws():
        config = copy.deepcopy(architecture.config)
        outline = architecture.module_class._from_config(config, attn_implementation="eager")
        if shard and shard.count > 1:  # it never runs, so its peers need no group
            _divide(architecture, outline, shard, Peers(cast("Any", None), shard.count, ordered=False))
    return outline


def read_module(architecture: Architecture, paths: Sequence[Path], variant: str | None, dtype: torch.dtype) -> Any:
    """On the host. With no files its weights are random."""
    module_class, options = architecture.module_class, {"dtype": dtype, "attn_implementation": "eager"}
    with in_one_line(architecture), torch.random.fork_rng(devices=[]), contextlib.ExitStack() as held:
        torch.default_generator.manual_seed(0)
        if not paths:
            return module_class._from_config(architecture.config, **options).eval().requires_grad_(False)
        module, report = module_class.from_pretrained(
            held.enter_context(_weights_alone(paths)),
            config=architecture.config,
            generation_config=transformers.GenerationConfig(),
            variant=variant,
            use_safetensors=paths[0].suffix == ".safetensors",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
            **options,
        )
    problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    problems += [
        f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in sorted(report["mismatched_keys"])
    ]
    problems += [f"{name} has no place" for name in sorted(report["unexpected_keys"]) if not is_harmless(name)]
    refuse_weights(str(paths[0].parent), problems)
    return module.eval().requires_grad_(False)


@contextlib.contextmanager
def _weights_alone(paths: Sequence[Path]) -> Iterator[str]:
    """A folder of links to these files and their index. transformers would apply an adapter that lies beside them."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (*paths, *paths[0].parent.glob("*.index*.json")):
            Path(folder, path.name).symlink_to(path.absolute())
        yield folder


def checksums(module: Any) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in module.state_dict().items()}


def serve_module(
    architecture: Architecture,
    quantization: ModuleQuantization,
    shard: Shard,
    device: Device,
    peers: Peers | None,
    block_size: int,
) -> ModuleNetwork:
    module, ops, place = quantization.module, device.ops, device.place
    with in_one_line(architecture):
        if peers:
            _divide(architecture, module, shard, peers)
        quantized = quantization.apply(device)
        module.to(place)
        network = ModuleNetwork(architecture.spec, shard, ops, place, device.activation_dtype, module, quantized)
        check_module(network, block_size)
    return network


def _divide(architecture: Architecture, module: Any, shard: Shard, peers: Peers) -> None:
    attention = Attention(architecture.spec.attention, architecture.spec, 0, shard)
    divide_module(module.get_decoder(), attention, shard.index, peers)
    for block in module.modules():
        if hasattr(block, "num_key_value_groups"):
            block.num_key_value_groups = len(attention.heads) // len(attention.kv_heads)
