"""Sets a worker up to speculate."""

import json
import logging

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.memory.needs import draft_rank
from tokenloom_worker.models.drafters.network import DrafterNetwork
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.drafter_stage import DrafterStage
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.plan import Limits
from tokenloom_worker.speculation.draft_model import DraftModel
from tokenloom_worker.speculation.drafter import Drafter
from tokenloom_worker.speculation.policy import Proposer, Speculator
from tokenloom_worker.speculation.prompt_lookup import PromptLookup
from tokenloom_worker.startup.stage import Loaded, load_stage
from tokenloom_worker.text.files import TextFiles
from tokenloom_worker.text.sentencepiece_files import read_pieces

log = logging.getLogger(__name__)


def check_draft(options: EngineOptions, model: ModelDescription, text: TextFiles) -> None:
    """Before any weights are loaded. With other tokens, every draft token would be wrong."""
    if model.draft:
        draft_options, draft = model.draft
        if _differ(text, draft.text(draft_options).read()):
            raise StartupError(f"--speculate {options.speculate} has another vocabulary than {options.model}")


def open_speculator(loaded: Loaded, colocated: int, pace: Pace) -> Speculator | None:
    """A draft model or a drafter runs whole on rank 0, in the memory that was set aside for it."""
    options, model = loaded.rank.options, loaded.rank.model
    proposers: list[Proposer] = []
    if loaded.drafter:
        try:
            proposers.append(_open_drafter(loaded, loaded.drafter))
        except Exception as error:  # such as a kernel that does not compile for its shapes
            loaded.stage.device.queue.wait()  # which raises if the device is lost
            log.exception("a step of the drafter failed")
            model = model.without_drafter(f"its first steps failed: {error}")
    elif model.draft:
        proposers.append(_open_draft_model(loaded, colocated))
    if model.drafter:
        log.info("%s", model.drafter.summary)
    if options.speculate == "ngram" or (options.speculate == "auto" and loaded.stage.device.on_host):
        proposers.append(PromptLookup())
    return Speculator(proposers[0], pace, *proposers[1:]) if proposers else None


def _open_draft_model(loaded: Loaded, colocated: int) -> DraftModel:
    model, device = loaded.rank.model, loaded.stage.device
    log.info("loading the draft model %s", loaded.rank.options.speculate)
    rank = draft_rank(model, loaded.dtype, device)
    sharers = colocated * (loaded.stage.split.local_ranks if device.on_host else 1)
    world = World(Split(), lost=lambda reason: None, stop=lambda: None)
    runner = Runner(load_stage(rank.options, rank.model, world, sharers, lambda done, total: None).stage)
    runner.warm_up()
    return DraftModel(runner, model.spec.vocab_size)


def _open_drafter(loaded: Loaded, network: DrafterNetwork) -> Drafter:
    rank, device, hidden = loaded.rank.drafter, loaded.stage.device, loaded.stage.memory.hidden
    assert rank and hidden  # noqa: PT018
    blocks, context = (rank.options.kv_cache_memory or 0) // rank.block_bytes, rank.model.context
    limits = Limits(blocks, rank.options.block_size, context, *rank.batch_limits(context), groups=rank.groups)
    stage = DrafterStage(network, device, limits, rank.estimate.cache.dtype, rank.model.inputs, hidden)
    if device.capture and not (stage.capture() and stage.replays_rightly()):
        stage.graphs, stage.prompt_graphs = {}, {}
    runner = Runner(stage)
    runner.warm_up()
    return Drafter(runner, loaded.rank.model.spec.vocab_size, hidden)


def _differ(first: TextFiles, second: TextFiles) -> bool:
    """Added tokens may differ, as between a base and its chat model. So may the padding that a GGUF file names."""
    if not (first.tokenizer and second.tokenizer) and not (first.sentencepiece and second.sentencepiece):
        return False
    (ours, our_added), (theirs, their_added) = _vocabulary(first), _vocabulary(second)
    differing = {token for token, text in ours.items() ^ theirs.items() if text != f"[PAD{token}]"}
    return bool(differing - our_added - their_added)


def _vocabulary(text: TextFiles) -> tuple[dict[int, str], set[int]]:
    """Each token's text, and the ids of the added ones."""
    if rules := text.sentencepiece:
        return dict(enumerate(read_pieces(rules.model), rules.id_offset)), {token.id for token in rules.added}
    definition = json.loads(text.tokenizer)
    vocab, added = definition["model"]["vocab"], {entry["id"] for entry in definition.get("added_tokens") or ()}
    if isinstance(vocab, dict):
        return {token: piece for piece, token in vocab.items()}, added
    return {token: piece for token, (piece, _) in enumerate(vocab)}, added
