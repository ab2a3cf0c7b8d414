"""Sets a worker up to speculate."""

import json
import logging

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.memory.needs import draft_rank
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.speculation.draft_model import DraftModel
from tokenloom_worker.speculation.policy import Proposer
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


def open_proposer(options: EngineOptions, model: ModelDescription, loaded: Loaded, colocated: int) -> Proposer | None:
    """A draft model runs whole on rank 0, in the memory that was set aside for it."""
    device = loaded.stage.device
    if not model.draft:
        looks_up = options.speculate == "ngram" or (options.speculate == "auto" and device.on_host)
        return PromptLookup() if looks_up else None
    log.info("loading the draft model %s", options.speculate)
    rank = draft_rank(model, loaded.dtype, device)
    sharers = colocated * (loaded.stage.split.local_ranks if device.on_host else 1)
    world = World(Split(), lost=lambda reason: None, stop=lambda: None)
    runner = Runner(load_stage(rank.options, rank.model, world, sharers, lambda done, total: None).stage)
    runner.warm_up()
    return DraftModel(runner, model.spec.vocab_size)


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
