"""Loads a transformers module, and holds its paged form to its own attention before it serves."""

import contextlib
import copy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.models.fallback.architecture import Architecture
from tokenloom_worker.models.fallback.module import ATTENTION, ModuleNetwork, UnsupportedError
from tokenloom_worker.models.fallback.sharding import divide_module
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.ops.batch import ForwardBatch, Sequences
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.weights.leftovers import is_harmless
from tokenloom_worker.weights.stored import checksum, refuse_weights

_TRIAL_TOKENS = 12


@contextlib.contextmanager
def _in_one_line(architecture: Architecture) -> Iterator[None]:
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
        reason = str(error) if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
        raise architecture.refusal(reason) from None
    finally:
        transformers.logging.set_verbosity(level)


def count_weights(architecture: Architecture, shard: Shard, shards: int) -> int:
    """In one rank's shard."""
    with _in_one_line(architecture), torch.random.fork_rng(devices=[]), torch.device("meta"):
        outline = architecture.module_class._from_config(
            copy.deepcopy(architecture.config), attn_implementation="eager"
        )
        if shards > 1:  # an outline never runs, so its peers need no group
            peers = Peers(cast("Any", None), shards, ordered=False)
            divide_module(
                outline.get_decoder(),
                Attention(architecture.spec.attention, architecture.spec, 0, shard),
                shard.index,
                peers,
            )
    return sum(parameter.numel() for parameter in outline.parameters())


def read_module(architecture: Architecture, paths: Sequence[Path], variant: str | None, dtype: torch.dtype) -> Any:
    """On the host. With no files its weights are random."""
    module_class, options = architecture.module_class, {"dtype": dtype, "attn_implementation": "eager"}
    with _in_one_line(architecture), torch.random.fork_rng(devices=[]), contextlib.ExitStack() as held:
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
    architecture: Architecture, module: Any, shard: Shard, device: Device, rank: int, peers: Peers | None
) -> ModuleNetwork:
    network = ModuleNetwork(architecture.spec, shard, device, module)
    with _in_one_line(architecture):
        if peers:
            divide_module(module.get_decoder(), network.attention, rank, peers)
            for block in module.modules():
                if hasattr(block, "num_key_value_groups"):
                    block.num_key_value_groups = len(network.attention.heads) // len(network.attention.kv_heads)
        module.to(device.place)
        _check(network)
    return network


def _check(network: ModuleNetwork) -> None:
    """Two sequences in two steps. That shows state outside attention, and positions that ignore the caller's."""
    module, device, layers, half = network.module, network.device, network.shard.layers, _TRIAL_TOKENS // 2
    ids = (torch.arange(2 * _TRIAL_TOKENS).view(2, -1) * 37 + 11).remainder(network.spec.vocab_size).to(device.place)
    expected = module(input_ids=ids, use_cache=False).logits[:, -1].float()
    module.set_attn_implementation({"text_config": ATTENTION} if hasattr(module.config, "text_config") else ATTENTION)

    def indices(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device.place)

    shape = (2, len(network.attention.kv_heads), 16, network.spec.attention.head_size)
    caches = {index: device.ops.allocate_cache(shape, module.dtype) for index in layers}
    for span in (range(half), range(half, half + half - 1), range(2 * half - 1, 2 * half)):
        count, positions = len(span), indices(*span, *span)
        sequences = Sequences(indices(count, count), indices(span.stop, span.stop), indices(0, 1), indices(0, 1))
        slots, rows = indices(*span, *(16 + index for index in span)), indices(count - 1, 2 * count - 1)
        batch = ForwardBatch(
            ids[:, span.start : span.stop].flatten().int(), positions, slots, sequences, rows, positions
        )
        hidden = network.forward(batch, caches, layers)
    got = network.logits(hidden)[:, : expected.shape[1]].float()
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    if not (got - expected).norm() <= spread * (1e-3 if module.dtype == torch.float32 else 0.25):
        raise UnsupportedError("on paged attention it does not give its own logits")
