"""All the workers: which models they serve, and which one gets a request."""

import asyncio
import logging
import weakref
from collections.abc import Callable, Sequence

from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError, quote
from tokenloom.tokens import ModelCard, TokenRequest
from tokenloom_router.fleet.link import ServedModel, WorkerLink
from tokenloom_router.text.model_text import ModelText

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, addresses: Sequence[str], wait_seconds: float) -> None:
        self.links = [WorkerLink(address, self._text_for, self._changed) for address in dict.fromkeys(addresses)]
        self.ready: dict[WorkerLink, ServedModel] = {}
        self.change = asyncio.Event()  # set, and replaced, whenever `ready` may differ
        self._wait_seconds = wait_seconds
        self._closed: str | None = None
        self._last_served: dict[WorkerLink, str] = {}
        self._texts: weakref.WeakValueDictionary[str, ModelText] = weakref.WeakValueDictionary()
        self._building = asyncio.Lock()

    async def run(self) -> None:
        await asyncio.gather(*(link.run() for link in self.links))

    def close(self, reason: str) -> None:
        """Ends every wait for a worker."""
        self._closed = reason
        self._changed()

    async def find_model(self, name: str) -> ServedModel:
        """As the least loaded of its workers has it. They differ while a new version rolls out."""

        def serves(card: ModelCard) -> bool:
            # A model whose workers are away for now is worth waiting for. One that was never here is not.
            names = sorted(set(self._last_served.values()))
            if name and name not in names:
                raise NotFoundError(f"model {quote(name)} is not served; the models are {', '.join(names)}")
            if not name and len(names) > 1:
                raise InvalidArgumentError(f"model is empty; it must be one of {', '.join(names)}")
            return not name or card.name == name

        link = await self._least_loaded(serves)
        return self.ready[link]

    async def choose(self, card: ModelCard, request: TokenRequest) -> WorkerLink:
        """A worker with the very same model, so that a stream never goes on with other weights."""
        length = len(request.prompt) + request.sampling.max_tokens
        return await self._least_loaded(
            lambda other: (
                (other.name, other.fingerprint) == (card.name, card.fingerprint)
                and other.max_model_len >= length
                and other.allows(request.images)
            )
        )

    async def _least_loaded(self, suits: Callable[[ModelCard], bool]) -> WorkerLink:
        deadline = asyncio.get_running_loop().time() + self._wait_seconds
        while not (links := [link for link, model in self.ready.items() if suits(model.card)]):
            if self._closed:
                raise UnavailableError(self._closed)
            try:
                async with asyncio.timeout_at(deadline):
                    await self.change.wait()
            except TimeoutError:
                raise UnavailableError(f"no worker for this model was ready within {self._wait_seconds:g} s") from None
        return min(links, key=lambda link: link.choices / self.ready[link].card.max_batch_size)

    async def _text_for(self, card: ModelCard) -> ModelText:
        async with self._building:
            text = self._texts.get(card.fingerprint) or await asyncio.to_thread(ModelText, card)
            self._texts[card.fingerprint] = text
            return text

    def _changed(self) -> None:
        before, self.ready = self.ready, {link: link.model for link in self.links if link.model}
        for link in self.ready.keys() - before.keys():
            self._last_served[link] = self.ready[link].card.name
            log.info("worker %s serves %s", link.address, self._last_served[link])
        self.change.set()
        self.change = asyncio.Event()
