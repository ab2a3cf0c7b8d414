"""Asks workers about adapters. A router keeps nothing of them for long, so a new or replaced one just serves."""

import asyncio
import contextlib
import time
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tokenloom.errors import InvalidArgumentError, NotFoundError, TokenloomError, UnavailableError
from tokenloom.protocol import wire
from tokenloom.protocol.tokens import AdapterCard, AdapterVersion, ModelCard
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.pool import Pool
from tokenloom_router.fleet.session import Session
from tokenloom_router.text.model_text import ModelText

_FRESH_SECONDS = 0.5
_DESCRIBE_SECONDS = 120.0  # a worker reads and hashes a new adapter's files
_LIST_SECONDS = 2.0
_HEDGE_SECONDS = 1.0  # after this, more workers are asked beside a slow one
_KEPT_TEXTS = 32  # beside those in use; a tokenizer takes tens of megabytes
_WIDE_SEARCHES = 4  # at once, so that made-up names cannot have a large fleet swamp the router


@dataclass(frozen=True)
class ServedModel:
    """A model as one request sees it."""

    card: ModelCard
    text: ModelText
    adapter: AdapterVersion | None = None
    reserved_tokens: int = 0  # of a worker's context, by a learned prompt
    lacking: frozenset[Session] = frozenset()  # workers that are known not to have the adapter


class Adapters:
    def __init__(self) -> None:
        self._found: OrderedDict[tuple[Pool[Session], str], tuple[float, ServedModel]] = OrderedDict()
        self._texts: weakref.WeakValueDictionary[tuple[str, str], ModelText] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[ModelText, None] = OrderedDict()
        self._fetching: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()
        self._wide = asyncio.Semaphore(_WIDE_SEARCHES)

    async def find(self, pool: Pool[Session], name: str, doubted: Collection[Session] = ()) -> ServedModel | None:
        """None if no worker has it. `doubted` are workers that have just turned the last answer down.

        Raises InvalidArgumentError if it is broken wherever it is, and UnavailableError if no worker answered.
        """
        now = time.monotonic()
        while self._found and next(iter(self._found.values()))[0] < now:
            self._found.popitem(last=False)
        if not doubted and (known := self._found.get((pool, name))) and known[0] >= now:
            return known[1]
        served = await self._search(pool, name, doubted)
        self._found.pop((pool, name), None)
        if served:
            self._found[pool, name] = now + _FRESH_SECONDS, served
        return served

    async def _search(self, pool: Pool[Session], name: str, doubted: Collection[Session]) -> ServedModel | None:
        """Asks one worker, and then more and more of them."""
        unasked = [session for session in pool.members if session.serves_adapters]
        if not unasked:
            return None
        first = zlib.crc32(name.encode()) % len(unasked)
        unasked = sorted(unasked[first:] + unasked[:first], key=doubted.__contains__)
        asking: dict[asyncio.Task[ServedModel], Session] = {}
        lacking: dict[Session, TokenloomError] = {}
        wave = 1
        try:
            while unasked or asking:
                async with self._wide if unasked and wave > 4 else contextlib.nullcontext():
                    asking |= {asyncio.create_task(self._ask(pool, each, name)): each for each in unasked[:wave]}
                    unasked, wave = unasked[wave:], 4 * wave
                    done, _ = await asyncio.wait(
                        asking, timeout=_HEDGE_SECONDS if unasked else None, return_when=asyncio.FIRST_COMPLETED
                    )
                for task in done:
                    session = asking.pop(task)
                    try:
                        return replace(task.result(), lacking=frozenset(lacking))
                    except (NotFoundError, InvalidArgumentError) as error:
                        lacking[session] = error
                    except UnavailableError:
                        continue
        finally:
            for task in asking:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
        for refusal in lacking.values():
            if isinstance(refusal, InvalidArgumentError):
                raise refusal
        if not lacking:
            raise UnavailableError("no worker answered")
        return None

    async def _ask(self, pool: Pool[Session], session: Session, name: str) -> ServedModel:
        async def describe(with_text: bool) -> AdapterCard:
            request = pb.DescribeAdapterRequest(name=name, with_text=with_text)
            return wire.decode_adapter_card(await session.ask(session.stub.DescribeAdapter, request, _DESCRIBE_SECONDS))

        found, text, fingerprint = await describe(False), session.text, session.card.fingerprint
        if found.text_digest:
            key = fingerprint, found.text_digest
            async with self._fetching.setdefault(key, asyncio.Lock()):
                if known := self._texts.get(key):
                    text = known
                elif (found := await describe(True)).text_digest:  # it may have been replaced between the two calls
                    text = self._texts[fingerprint, found.text_digest] = await asyncio.to_thread(ModelText, found.model)
            self._kept[text] = None
            self._kept.move_to_end(text)
            if len(self._kept) > _KEPT_TEXTS:
                self._kept.popitem(last=False)
        reserved = session.card.max_model_len - found.model.max_model_len
        card = replace(
            wire.without_text(found.model),
            max_model_len=pool.card.max_model_len - reserved,
            max_images=pool.card.max_images,
            max_image_pixels=pool.card.max_image_pixels,
        )
        return ServedModel(card, text, found.version, reserved)


async def list_adapters(sessions: Sequence[Session]) -> list[str]:
    """Those that any of the workers has. Workers that see what the first sees do not send it again."""
    sessions = [session for session in sessions if session.serves_adapters]
    if not sessions:
        return []
    first = await _list(sessions[0], pb.ListAdaptersRequest())
    rest = await asyncio.gather(
        *(_list(each, pb.ListAdaptersRequest(known_digest=first.digest)) for each in sessions[1:])
    )
    return sorted({name for answer in (first, *rest) for name in answer.names})


async def sample_adapters(sessions: Sequence[Session], limit: int) -> tuple[Sequence[str], int]:
    """One worker's first adapters, and how many it has."""
    session = next((session for session in sessions if session.serves_adapters), None)
    answer = await _list(session, pb.ListAdaptersRequest(limit=limit)) if session else pb.ListAdaptersResponse()
    return answer.names, answer.total


async def _list(session: Session, request: pb.ListAdaptersRequest) -> pb.ListAdaptersResponse:
    try:
        answer: pb.ListAdaptersResponse = await session.ask(session.stub.ListAdapters, request, _LIST_SECONDS)
    except UnavailableError:
        return pb.ListAdaptersResponse()
    return answer
