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

log = logging.getLogger(__name__)


def check_draft(options: EngineOptions, model: ModelDescription, text: TextFiles) -> None:
    """Before any weights are loaded. With other tokens, every draft token would be wrong."""
    if model.draft:
        draft_options, draft = model.draft
        ours, theirs = _vocabulary(text), _vocabulary(draft.text(draft_options).read())
        if ours and theirs and type(ours) is type(theirs) and ours != theirs:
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


def _vocabulary(text: TextFiles) -> object:
    return (
        text.sentencepiece.model
        if text.sentencepiece
        else text.tokenizer and json.loads(text.tokenizer)["model"]["vocab"]
    )
