"""The one path that every request takes, whichever frontend it came by."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tokenloom.config.router import RouterOptions
from tokenloom.errors import ContextLengthExceededError, RouterShutDownError, TokenloomError, context_exceeded
from tokenloom.protocol.images import PlacedImage
from tokenloom.protocol.pooling import Task
from tokenloom.protocol.prefixes import turn_marks
from tokenloom.protocol.request import Caller, Request, RetrievalRequest
from tokenloom.protocol.tokens import TokenRequest
from tokenloom.serving.tracing import Tracer
from tokenloom_router.fleet.adapters import ServedModel, list_adapters
from tokenloom_router.fleet.admission import Admission
from tokenloom_router.fleet.catalog import ModelCatalog
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.quarantine import Quarantine
from tokenloom_router.fleet.session import Session
from tokenloom_router.keys import ANYONE, ApiKeys, Tenant
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline import resumption, validate
from tokenloom_router.pipeline.answer_rules import answer_rules
from tokenloom_router.pipeline.choice import TextOptions
from tokenloom_router.pipeline.constraints import Grammars
from tokenloom_router.pipeline.generation import Generation, Prepared, Surroundings
from tokenloom_router.pipeline.ledger import Claim, Ledger
from tokenloom_router.pipeline.pacer import Pacer
from tokenloom_router.pipeline.placement import Origin
from tokenloom_router.pipeline.pooling import Pooled, Pooling, VersionGone
from tokenloom_router.pipeline.pooling_input import Packer, check_retrieval, queue_places
from tokenloom_router.pipeline.reader_clock import ReaderClock
from tokenloom_router.pipeline.record import Record
from tokenloom_router.pipeline.token_filters import with_token_filters
from tokenloom_router.processes.peers import Peers
from tokenloom_router.text.chat.images import CheckedImage, check_images, place_images
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.tokenizers.prompt_size import PIECE_LENGTH

# A client cancels at its deadline, which passes a moment before the server's copy of it.
_DEADLINE_SLACK = 0.1
_INLINE_CHARACTERS = 2048  # tokenizing a prompt this short takes about as long as handing it to a thread and back


class Pipeline:
    def __init__(
        self, fleet: Fleet, keys: ApiKeys, metrics: RouterMetrics, tracer: Tracer, options: RouterOptions, peers: Peers
    ) -> None:
        self._catalog = ModelCatalog(fleet, options.model_alias)
        self.ledger = Ledger(Admission(self._catalog.capacity, options.max_queue, options.max_queued_images), peers)
        self._around = Surroundings(fleet, Quarantine(peers), Pacer(), options.max_stream_backlog, self.ledger)
        self._peers = peers
        self._keys = keys
        self._grammars = Grammars()
        self._metrics = metrics
        self._tracer = tracer
        self._options = options
        # Long texts take turns, which bounds their memory and keeps short ones from waiting behind them.
        self._long_texts = ThreadPoolExecutor(1)
        self._slices = ThreadPoolExecutor(1)  # of requests with many texts
        self._images = ThreadPoolExecutor(1)  # so that only one is ever decoded
        self._records: set[Record] = set()
        metrics.watch(lambda: [(record.model, record.started) for record in list(self._records)])
        peers.provide("activity", self._own_activity)

    @contextlib.contextmanager
    def reading(self, caller: Caller) -> Iterator[None]:
        """Goes around a frontend's reading of its own format: the key is checked first, and a refusal is counted."""
        tenant = ANYONE
        try:
            tenant = self._keys.tenant_of(caller.api_key)
            yield
        except TokenloomError as error:
            record = Record(Request(), caller, self._tracer)
            record.tenant = tenant
            record.close(error.status.lower(), self._metrics, log_prompt=False)
            raise

    @contextlib.asynccontextmanager
    async def generate(self, request: Request, caller: Caller) -> AsyncIterator[Generation]:
        """Leaving the block, in any way, frees the request on its worker."""
        with self._recording(request, caller) as record:
            tenant = record.tenant
            validate.check_request(request)
            resumption.check_resume(request)
            record.model = self._catalog.guess(request.model, Task.GENERATE)
            image_bytes = validate.image_bytes(request.messages)
            claim = Claim(tenant, record.model, request.n, request.n, image_bytes, request.priority)
            async with self.ledger.admit(claim):
                origin = Origin(
                    record.request_id, tenant, request.priority, record.arrived, caller.timeout, record.span
                )
                prepare = partial(self._prepare, request, record)
                prepared = await prepare(())
                await self.ledger.pay(tenant, len(prepared.request.prompt))
                with ReaderClock(self._options.reader_timeout) as clock:
                    record.generation = Generation(origin, prepared, prepare, self._around, clock)
                    with contextlib.closing(record.generation):
                        if request.resume:
                            await record.generation.resume(request.resume)
                        yield record.generation

    async def pool(self, request: RetrievalRequest, caller: Caller) -> Pooled:
        """Embeds or reranks. All of an answer comes from one version of the model."""
        with self._recording(request, caller) as record:
            tenant = record.tenant
            check_retrieval(request)
            record.model = self._catalog.guess(request.model, request.task)
            claim = Claim(tenant, record.model, queue_places(request), choices=1, priority=request.priority)
            async with self.ledger.admit(claim):
                origin = Origin(
                    record.request_id, tenant, request.priority, record.arrived, caller.timeout, record.span
                )
                while True:
                    model = await self._catalog.find(request.model, "", task=request.task)
                    record.model = model.card.name
                    packer = await self._pack(request, model, tenant)
                    if not record.pooling:  # it pays once
                        await self.ledger.pay(tenant, packer.tokens)
                    record.pooling = Pooling(origin, model, packer, self._around, self._metrics.of(record.model))
                    with contextlib.suppress(VersionGone):
                        return await record.pooling.run()

    @contextlib.contextmanager
    def _recording(self, request: Request | RetrievalRequest, caller: Caller) -> Iterator[Record]:
        """Checks the key, and notes how the request ends."""
        record, outcome = Record(request, caller, self._tracer), "internal"
        self._records.add(record)
        try:
            record.tenant = self._keys.tenant_of(caller.api_key)
            yield record
            outcome = "ok"
        except TokenloomError as error:
            outcome = error.status.lower()
            raise
        except asyncio.CancelledError:
            expired = (
                caller.timeout is not None and time.monotonic() - record.arrived >= caller.timeout - _DEADLINE_SLACK
            )
            outcome = "deadline_exceeded" if expired else "cancelled"
            raise
        finally:
            self._records.remove(record)
            record.close(outcome, self._metrics, self._options.log_prompts)
            record.generation = None  # it refers back to the record

    async def tokenize(self, request: Request, caller: Caller, add_special_tokens: bool = True) -> list[int]:
        """The prompt that `generate` would use. Only the fields that shape it are read."""
        prompt, messages = request.prompt, request.messages
        tenant = self._keys.tenant_of(caller.api_key)
        validate.check_tokenize(request)
        claim = Claim(tenant, self._catalog.guess(request.model), image_bytes=validate.image_bytes(messages))
        async with self.ledger.admit(claim):
            model = await self._catalog.find(request.model, request.adapter)
            validate.check_input(prompt, messages, model.card)
            limit = validate.conversion_limit(model.card)
            return (await self._encode(model, request, tenant, limit, add_special_tokens))[0]

    async def detokenize(
        self, caller: Caller, name: str, adapter: str, token_ids: Sequence[int], skip_special_tokens: bool
    ) -> str:
        tenant = self._keys.tenant_of(caller.api_key)
        async with self.ledger.admit(Claim(tenant, self._catalog.guess(name))):
            model = await self._catalog.find(name, adapter)
            await asyncio.to_thread(validate.check_detokenize, token_ids, model.card)
            return await asyncio.to_thread(
                model.text.need_tokenizer("token_ids").decode, token_ids, skip_special_tokens
            )

    async def describe(self, caller: Caller, name: str, adapter: str) -> ServedModel:
        tenant = self._keys.tenant_of(caller.api_key)
        async with self.ledger.admit(Claim(tenant, self._catalog.guess(name))):
            return await self._catalog.find(name, adapter)

    async def list_models(self, caller: Caller) -> list[tuple[Sequence[Session], list[str]]]:
        """The workers of each version of each model, and their adapters."""
        self._keys.tenant_of(caller.api_key)
        models = self._around.fleet.models.values()
        versions = sorted(
            (pool.members for model in models for pool in model.pools.values()), key=lambda each: each[0].number
        )
        return list(zip(versions, await asyncio.gather(*map(list_adapters, versions)), strict=True))

    def queued(self, model: str) -> int:
        """Choices that wait in this process for a worker with room."""
        return self._around.fleet.models[model].line.choices

    async def activity(self) -> tuple[Counter[str], Counter[str]]:
        """Of the whole router: the queued choices by model, and the generated tokens by worker."""
        queued, generated = zip(*await self._peers.gather("activity"), strict=True)
        return sum(queued, Counter()), sum(generated, Counter())

    def _own_activity(self) -> tuple[Counter[str], Counter[str]]:
        fleet = self._around.fleet
        queued = Counter({model: self.queued(model) for model in fleet.models})
        return queued, Counter({session.address: session.generated_tokens for session in fleet.ready()})

    def end_all(self) -> None:
        reason = "the router shut down before this request finished"
        self._around.fleet.close(reason)
        for record in self._records:
            if work := record.generation or record.pooling:
                work.stop(RouterShutDownError(reason))

    async def _pack(self, request: RetrievalRequest, model: ServedModel, tenant: Tenant) -> Packer:
        packer, run = Packer(request, model, tenant), asyncio.get_running_loop().run_in_executor
        for indices, characters in packer.slices():
            if characters <= _INLINE_CHARACTERS and len(indices) == len(request.texts):
                packer.add(indices)
            else:
                await run(self._long_texts if characters > PIECE_LENGTH else self._slices, packer.add, indices)
        return packer

    async def _prepare(self, request: Request, record: Record, doubted: Collection[Session]) -> Prepared:
        model = await self._catalog.find(request.model, request.adapter, doubted, Task.GENERATE)
        if request.resume:
            model = await self._catalog.version_of(model, resumption.model_fingerprint(request.resume))
        record.model = model.card.name
        validate.check_against_model(request, model.card, model.text)
        prompt = request.prompt_token_ids
        images: Sequence[PlacedImage] = ()
        if not prompt:
            limit = validate.encoding_limit(request, model.card)
            prompt, images = await self._encode(model, request, record.tenant, limit)
        prompt = validate.truncated(request, prompt, model.card)
        sampling = validate.resolve_sampling(request, prompt, model.card)
        if request.allowed_token_ids or request.bad_words:
            sampling = await asyncio.to_thread(with_token_filters, sampling, request, model.text, model.card.vocab_size)
        stops = (*request.stop, *(model.text.chat_stops if request.messages and not request.ignore_eos else ()))
        find_rules = partial(answer_rules, request, model.text, prompt, sampling)
        rules = await asyncio.to_thread(find_rules) if request.tools else find_rules()
        grammar, check, constraint = "", None, rules.constraint
        if constraint:
            sampling = validate.constrain_sampling(
                constraint.field, request, sampling, model.card, model.text, rules.free_text
            )
            grammar, check = await self._grammars.compile(constraint)
        cache_salt = self._salt(record.tenant, request.cache_salt)
        turn, previous_turn = turn_marks(request.messages, cache_salt) if request.tools else (0, 0)
        tokens = TokenRequest(
            prompt,
            sampling,
            choices=dict.fromkeys(range(request.n), ()),
            priority=record.tenant.grant(request.priority),
            cache_salt=cache_salt,
            images=images,
            adapter=model.adapter,
            grammar=grammar,
            tenant=record.tenant.name,
            tenant_weight=record.tenant.weight,
            turn=turn,
        )
        return Prepared(
            model,
            tokens,
            stops if rules.free_text else (),
            self._metrics.of(record.model),
            rules.calls,
            constraint.field if constraint else "",
            open_ended=not request.max_tokens,
            check=check,
            reasoning=rules.reasoning,
            previous_turn=previous_turn,
            text_options=TextOptions.of(request),
        )

    def _salt(self, tenant: Tenant, given: str) -> str:
        """A cache hit shows in usage and timing what others have sent. No name has a space, so none can be forged."""
        owner = "" if self._options.share_prefix_cache else tenant.name
        return f"{owner} {given}" if owner or given else ""

    async def _encode(
        self, model: ServedModel, request: Request, tenant: Tenant, limit: int, special: bool = True
    ) -> tuple[list[int], Sequence[PlacedImage]]:
        prompt, messages = request.prompt, request.messages
        tools = () if request.tool_choice == "none" else request.tools

        def encode(images: Sequence[CheckedImage] = ()) -> list[int]:
            options = TemplateOptions.of(request, self._salt(tenant, request.cache_salt))
            return model.text.encode(prompt, messages, limit, special, images, tools, options)

        try:
            if prompt is not None and len(prompt) <= _INLINE_CHARACTERS:
                return model.text.encode(prompt, messages, limit, special), ()
            run, rule = asyncio.get_running_loop().run_in_executor, model.card.image_rule
            threads = self._long_texts if validate.text_size(prompt, messages) > PIECE_LENGTH else None
            if not rule or not any(message.all_images for message in messages):
                return await run(threads, encode), ()
            images = await run(self._images, check_images, messages, model.card.max_image_pixels)
            ids = await run(threads, encode, images)
            return ids, place_images(rule, ids, images)
        except ContextLengthExceededError as error:  # workers that share a tokenizer may differ in their contexts
            raise context_exceeded(str(error), model.card.max_model_len, "messages" if messages else "prompt") from None
