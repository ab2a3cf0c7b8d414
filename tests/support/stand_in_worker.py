"""A real worker process around an engine that needs no model, so that a test can start many: run it as `tokenloom`.

A token is a hash of the request's whole state and of MODEL, which stands for the weights. A step takes $STEP seconds.
It loads for as long as the file $LOADING exists. A prompt that starts with CRASH ends the process.
Each subfolder of --adapter-dir is an adapter, with a `card.json` of the fields in which its model differs.
One whose folder has a file `slow` is not described until that is gone.
With --task it embeds or reranks, and its numbers are hashes of a text's ids: see `pooled`.
"""

import hashlib
import json
import os
import sys
import time
import zlib
from array import array
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from tests.support.tokenizers import CHAT_TEMPLATE, EOS, byte_level
from tokenloom.cli.main import main
from tokenloom.errors import InvalidArgumentError, NotFoundError
from tokenloom.protocol.pooling import PoolingRules, Task
from tokenloom.protocol.tokens import AdapterCard, AdapterUse, AdapterVersion, FinishReason, Load, ModelCard, TokenEvent
from tokenloom_worker.kv_cache.connectors.remote import TransferTotals
from tokenloom_worker.scheduling.plan import Limits
from tokenloom_worker.scheduling.scheduler import Totals
from tokenloom_worker.scheduling.texts import TextQueue

PROGRAM = (sys.executable, "-m", "tests.support.stand_in_worker")
CRASH = 7
CARD = ModelCard(
    name="m",
    fingerprint="m",
    dtype="float32",
    max_model_len=65536,
    vocab_size=300,
    eos_token_ids=[EOS],
    sampling_defaults={},
    tokenizer=byte_level().to_str(),
    sentencepiece=None,
    chat_template=CHAT_TEMPLATE,
    chat_format=None,
    infilling=None,
    special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    device="none",
    kernels="none",
    reproducible=True,
    max_batch_size=64,
)


def answer(weights, prompt, count, adapter=""):
    """What a request with seed 0 gets. `adapter` is the text of its card.json."""
    digest = adapter and hashlib.sha256(adapter.encode()).hexdigest()
    return [_token(_state(weights, prompt, 0, digest), 0, position) for position in range(count)]


def pooled(token_ids, dimensions):
    """A text's vector, or in one dimension a pair's score. float32 holds each number exactly."""
    return [zlib.crc32(repr((list(token_ids), place)).encode()) % (1 << 20) / (1 << 20) for place in range(dimensions)]


def _card(options):
    while os.path.exists(os.environ.get("LOADING", "")):
        time.sleep(0.02)
    return replace(
        CARD,
        name=options.served_model_name or options.model,
        fingerprint=options.model,
        max_model_len=options.max_model_len or CARD.max_model_len,
        max_batch_size=options.max_batch_size or CARD.max_batch_size,
    )


def _state(weights, prompt, seed, digest):
    return zlib.crc32(repr((weights, list(prompt), seed, digest)).encode())


def _token(state, choice, position):
    return 10 + zlib.crc32(f"{choice} {position}".encode(), state) % 200


class _Catalog:
    def __init__(self, folder, card):
        self.use = AdapterUse(slots=8)
        self._folder, self._card = Path(folder), card

    def names(self):
        return sorted(os.listdir(self._folder))

    def recall(self, name):
        return None if (self._folder / name / "slow").exists() else self.describe(name)

    def describe(self, name):
        if name not in self.names():
            raise NotFoundError(name)
        while (self._folder / name / "slow").exists():
            time.sleep(0.02)
        try:
            changes = json.loads(content := (self._folder / name / "card.json").read_bytes())
        except (OSError, ValueError):
            raise InvalidArgumentError(f"adapter {name!r} has no readable card.json") from None
        changes.pop("weights", None)
        text = repr([changes.get(field) for field in ("tokenizer", "chat_template")])
        text_digest = hashlib.sha256(text.encode()).hexdigest() if text != "[None, None]" else ""
        version = AdapterVersion(name, hashlib.sha256(content).hexdigest())
        return AdapterCard(version, "lora", replace(self._card, **changes), text_digest)


class _Engine:
    only_decodes = True
    fallbacks = weight_bytes = ()
    mover = None
    transfers = SimpleNamespace(totals=TransferTotals())
    gate = SimpleNamespace(tiles=None)
    turns = SimpleNamespace(keep=lambda turn, previous: None)
    cache = SimpleNamespace(host=SimpleNamespace(size=0, used=0, saved=0, loaded=0))

    def __init__(self, options):
        self.card = _card(options)
        self.adapters = _Catalog(options.adapter_dir, self.card) if options.adapter_dir else None
        self.scheduler = self
        self.limits = Limits(4096, 16, self.card.max_model_len, 384, self.card.max_batch_size)
        self.totals = Totals()
        self._choices = {}  # by (priority, key, index): state, tokens so far, and the most
        self._refusals = []

    @property
    def load(self):
        running = min(len(self._choices), self.card.max_batch_size)
        return Load(running, len(self._choices) - running)

    def add(self, key, request):
        if request.prompt[0] == CRASH:
            time.sleep(0.1)
            os._exit(9)
        if adapter := request.adapter:
            try:
                current = self.adapters.describe(adapter.name).version
            except (NotFoundError, InvalidArgumentError):
                current = None
            if current != adapter:
                self._refusals.append(TokenEvent(key, 0, error="stale", stale=True))
                return
            self.adapters.use = replace(self.adapters.use, loaded=self.adapters.use.loaded | {adapter.name})
        self.totals.prompt_tokens += len(request.prompt)
        state = _state(self.card.fingerprint, request.prompt, request.sampling.seed, adapter.digest if adapter else "")
        for index, tokens in request.choices.items():
            self._choices[request.priority, key, index] = state, len(tokens), request.sampling.max_tokens

    def abort(self, key, choice=None):
        self._choices = {at: rest for at, rest in self._choices.items() if at[1] != key or choice not in (None, at[2])}

    def step(self):
        events, self._refusals = self._refusals, []
        if not self._choices:
            return events or None
        time.sleep(float(os.environ.get("STEP", 0.005)))
        for at in sorted(self._choices)[: self.card.max_batch_size]:
            (_, key, index), (state, done, most) = at, self._choices.pop(at)
            if done + 1 < most:
                self._choices[at] = state, done + 1, most
            finish = None if at in self._choices else FinishReason.LENGTH
            events.append(TokenEvent(key, index, [_token(state, index, done)], finish_reason=finish))
            self.totals.generated_tokens += 1
        return events

    def close(self, failure):
        pass


class _PoolingEngine:
    """A step answers the oldest request."""

    fallbacks = weight_bytes = ()
    totals = SimpleNamespace(steps=0, texts=0, tokens=0)

    def __init__(self, options):
        task, card = Task(options.task), _card(options)
        rules = PoolingRules(task=task, dimensions=8 if task is Task.EMBED else 1, prompts={"query": "query: "})
        self.card = replace(card, fingerprint=f"{card.fingerprint} {task}", chat_template="", pooling=rules)
        self.queue = TextQueue(1)
        self.add, self.abort = self.queue.add, self.queue.remove

    def step(self, exchange):
        if job := next(iter(self.queue.jobs.values()), None):
            exchange(())
            time.sleep(float(os.environ.get("STEP", 0.005)))
            ids, size = array("i", job.request.token_ids), job.request.dimensions or self.card.pooling.dimensions
            values = [each for start, end in pairwise(job.starts) for each in pooled(ids[start:end], size)]
            self.queue.remove(job.key)
            exchange([TokenEvent(job.key, 0, finish_reason=FinishReason.STOP, pooled=bytes(array("f", values)))])

    def close(self, failure):
        pass


if __name__ == "__main__":
    from tokenloom_worker.server import process as server

    server._load = lambda options, *_: (_PoolingEngine if options.task in ("embed", "rerank") else _Engine)(options)
    main()
