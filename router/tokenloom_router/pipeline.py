"""The one path that every request takes, whichever frontend it came by."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tokenloom.errors import TokenloomError, UnavailableError
from tokenloom.images import PlacedImage
from tokenloom.options import RouterOptions
from tokenloom.request import Message, Request
from tokenloom.tokens import TokenRequest
from tokenloom_router import validate
from tokenloom_router.fleet.admission import Admission
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.link import ServedModel
from tokenloom_router.generation import Generation, Prepared
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.text.image_slots import check_images, place_images
from tokenloom_router.text.tokenizer import PIECE_LENGTH

# A client cancels at its deadline, which passes a moment before the server's copy of it.
_DEADLINE_SLACK = 0.1


class Pipeline:
    def __init__(self, fleet: Fleet, metrics: RouterMetrics, options: RouterOptions) -> None:
        self.fleet = fleet
        self.admission = Admission(fleet, options.max_queue, options.max_queued_images)
        self._metrics = metrics
        self._max_backlog = options.max_stream_backlog
        # Long texts take turns, which bounds their memory and keeps short ones from waiting behind them.
        self._long_texts = ThreadPoolExecutor(1)
        self._images = ThreadPoolExecutor(1)  # so do images, and so only one is ever decoded
        self._requests = 0
        self._generations: set[Generation] = set()
        metrics.running.set_function(self._running)
        metrics.queued.set_function(lambda: self._requests - self._running())

    @contextlib.asynccontextmanager
    async def generate(self, request: Request, timeout: float | None = None) -> AsyncIterator[Generation]:
        """Leaving the block, in any way, frees the request on its worker."""
        arrived, generation = time.monotonic(), None
        # The label is a served model's name or empty, so made-up names add no series.
        name, outcome = "", "internal"
        self._requests += 1
        try:
            validate.check_request(request)
            with self.admission.admit(request.n, validate.image_bytes(request.messages)):
                model = await self.fleet.find_model(request.model)
                name = model.card.name
                prepared = await self._prepare(request, model, arrived)
                generation = Generation(prepared, self.fleet, self._metrics.of(name), self._max_backlog)
                self._generations.add(generation)
                yield generation
            outcome = "ok"
        except TokenloomError as error:
            outcome = error.status.lower()
            raise
        except asyncio.CancelledError:
            expired = timeout is not None and time.monotonic() - arrived >= timeout - _DEADLINE_SLACK
            outcome = "deadline_exceeded" if expired else "cancelled"
            raise
        finally:
            self._requests -= 1
            if generation:
                generation.stop()
                self._generations.remove(generation)
            usage = generation.usage if generation and generation.started else None
            self._metrics.finished(name, outcome, time.monotonic() - arrived, usage)

    async def tokenize(
        self, name: str, adapter: str, prompt: str | None, messages: Sequence[Message], add_special_tokens: bool
    ) -> list[int]:
        validate.check_tokenize(prompt, messages)
        with self.admission.admit(1, validate.image_bytes(messages)):
            model = await self.fleet.find_model(name)
            validate.check_adapter(adapter)
            validate.check_input(prompt, messages, model.card)
            limit = validate.conversion_limit(model.card)
            return (await self._encode(model, prompt, messages, limit, add_special_tokens))[0]

    async def detokenize(self, name: str, adapter: str, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        with self.admission.admit(1):
            model = await self.fleet.find_model(name)
            validate.check_adapter(adapter)
            await asyncio.to_thread(validate.check_detokenize, token_ids, model.card)
            return await asyncio.to_thread(
                model.text.need_tokenizer("token_ids").decode, token_ids, skip_special_tokens
            )

    def end_all(self) -> None:
        reason = "the router shut down before this request finished"
        self.fleet.close(reason)
        for generation in self._generations:
            generation.stop(UnavailableError(reason))

    async def _prepare(self, request: Request, model: ServedModel, arrived: float) -> Prepared:
        validate.check_against_model(request, model.card, model.text)
        prompt = list(request.prompt_token_ids)
        images: Sequence[PlacedImage] = ()
        if not prompt:
            prompt, images = await self._encode(model, request.prompt, request.messages, model.card.max_model_len)
        sampling = validate.resolve_sampling(request, prompt, model.card)
        tokens = TokenRequest(
            prompt, sampling, dict.fromkeys(range(request.n), ()), request.priority, request.cache_salt, images
        )
        stops = (*request.stop, *(model.text.chat_stops if request.messages and not request.ignore_eos else ()))
        return Prepared(request.request_id or uuid.uuid4().hex, model, tokens, stops, arrived)

    async def _encode(
        self, model: ServedModel, prompt: str | None, messages: Sequence[Message], limit: int, special: bool = True
    ) -> tuple[list[int], Sequence[PlacedImage]]:
        run, rule = asyncio.get_running_loop().run_in_executor, model.card.image_rule
        threads = self._long_texts if validate.text_size(prompt, messages) > PIECE_LENGTH else None
        if not rule or not any(message.images for message in messages):
            return await run(threads, model.text.encode, prompt, messages, limit, special), ()
        images = await run(self._images, check_images, messages, model.card.max_image_pixels)
        ids = await run(threads, model.text.encode, prompt, messages, limit, special, images)
        return ids, place_images(rule, ids, images)

    def _running(self) -> int:
        return sum(generation.started for generation in list(self._generations))  # a copy: scrapes have a thread
