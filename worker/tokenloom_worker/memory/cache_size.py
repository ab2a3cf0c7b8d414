"""From the room that is left, to KV blocks and a context. The planner and a starting worker decide alike, here."""

from dataclasses import dataclass, replace

from tokenloom.config.kv_cache import KVCacheOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size
from tokenloom_worker.kv_cache.states import LEAST_SLOTS
from tokenloom_worker.memory.needs import MemoryNeeds, Rank

_FRACTION = 0.9
_MODEST_CACHE = 1 << 30
_STATES_EACH = 4  # at most, for each sequence of a full batch: its own, and snapshots
_QUEUED_IMAGES = 512 << 20  # the files that a router lets wait by default


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    context: int
    states: int  # slots
    warning: str | None = None  # why the context is shorter than the model's


def memory_fraction(options: KVCacheOptions) -> float:
    """A cache of a stated size may take what the default would leave to others."""
    return options.memory_share * (options.memory_fraction or (_FRACTION if options.kv_cache_memory is None else 1.0))


def size_cache(rank: Rank, needs: MemoryNeeds, free: int) -> CacheSize:
    """`free` is what a loaded worker may still take."""
    options, context, block_bytes = rank.options, rank.model.context, needs.block_bytes
    room, asked = free - needs.step - needs.reserves, options.kv_cache_memory
    least = rank.blocks_for(1) * block_bytes + LEAST_SLOTS * needs.state_bytes
    whole = rank.blocks_for(context) * block_bytes
    beside = (
        f"{format_size(max(free, 0))} is free beside the weights, of which the largest step takes "
        f"{format_size(needs.step)} and reserves {format_size(needs.reserves)}"
    )
    if room < least:
        raise StartupError(f"there is no room for a KV cache: {beside}; `tokenloom plan` shows what would fit")
    if asked is not None and asked > room:
        raise StartupError(f"--kv-cache-memory is {format_size(asked)}, but only {format_size(room)} is left: {beside}")
    if asked is not None and asked < least:
        what = f"one block and {LEAST_SLOTS} recurrent states," if needs.state_bytes else "one block"
        raise StartupError(
            f"a KV cache of {format_size(asked)} cannot hold {what} of {format_size(least)}; raise --kv-cache-memory"
        )
    modest = rank.traits.on_host and not asked and not options.memory_fraction  # the machine's memory has other uses
    states = _count_states(rank, asked or room, 4 if modest else 2)
    budget, room = (each - states * needs.state_bytes for each in (asked or room, room))
    if modest:
        images = rank.model.inputs.images
        queued = min(_QUEUED_IMAGES, max(room - whole, 0)) if images and images.max_images else 0
        budget = min(room - queued, max(_MODEST_CACHE, whole if options.max_model_len else min(whole, room // 2)))
    blocks = budget // block_bytes
    if (longest := rank.context_in(blocks)) == context:
        return CacheSize(blocks, context, states)

    # A sequence that could not fit alone would wait for ever.
    problem = (
        f"a context of {context} tokens needs {format_size(whole)} of KV cache, "
        f"but {format_size(blocks * block_bytes)} holds only {longest} tokens"
    )
    more = "raise --kv-cache-memory" if budget < room else "see `tokenloom plan`"
    if options.max_model_len:
        raise StartupError(f"{problem}; lower --max-model-len or {more}")
    return CacheSize(blocks, longest, states, f"{problem}, so that is the limit; {more} for more")


def drafter_obstacle(rank: Rank, host_memory: int, free: int) -> str | None:
    """Why a drafter that nobody asked for costs too much. `free` is what the rank may take beside the served model."""

    def size(own: Rank) -> CacheSize:
        try:
            return size_cache(own, own.needs(host_memory), free - own.drafter_weights)
        except StartupError:
            return CacheSize(0, 0, 0)

    kept, without = size(rank), size(replace(rank, model=replace(rank.model, drafter=None)))
    if not kept.blocks:
        cost = "there is no memory for it"
    elif kept.context < without.context == rank.model.context:
        cost = f"it would cut the context from {without.context} to {kept.context} tokens"
    elif 2 * kept.blocks < without.blocks:
        cost = f"it would take {1 - kept.blocks / without.blocks:.0%} of the KV cache"
    else:
        return None
    return f"{cost}; see `tokenloom plan --speculate mtp`"


def _count_states(rank: Rank, budget: int, parts: int) -> int:
    """Recurrent states get one of so many parts of the budget, or less if the context needs the room."""
    if not rank.recurrent_layers:
        return 0
    context = rank.model.context
    beside_one, beside_all = (budget - rank.blocks_for(tokens) * rank.block_bytes for tokens in (1, context))
    own = min(budget // parts, beside_one, max(beside_all, 0 if rank.options.max_model_len else budget // 4))
    most = _STATES_EACH * max(rank.batch_limits(context)[1], 4)
    return min(max(own // rank.state_bytes, LEAST_SLOTS), most) if rank.state_bytes else most
