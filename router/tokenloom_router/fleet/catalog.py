"""Turns the `model` and `adapter` of a request into what is served under those names."""

import time
from collections.abc import Collection, Sequence

from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError, quote, some_of
from tokenloom.protocol.pooling import Task
from tokenloom_router.fleet.adapters import Adapters, ServedModel, sample_adapters
from tokenloom_router.fleet.fleet import Fleet, ServedName
from tokenloom_router.fleet.session import Session

_MOST_LISTED = 20
_MAX_NAME_CHARACTERS = 256
_RETRY_SECONDS = 0.25
_DOES = {Task.GENERATE: "generates text", Task.EMBED: "embeds", Task.RERANK: "reranks"}


class ModelCatalog:
    def __init__(self, fleet: Fleet, aliases: Sequence[str] = ()) -> None:
        """Each of `aliases` is ALIAS=MODEL."""
        self._aliases = [alias.split("=", 1) for alias in aliases]
        self._fleet = fleet
        self._adapters = Adapters()

    def guess(self, name: str, task: Task | None = None) -> str:
        """The model that a request will turn out to be for, without asking a worker. Empty if that is open."""
        name = name if name in self._fleet.models else self._alias_target(name)
        return name if name in self._fleet.models else able[0] if len(able := self._able(task)) == 1 else ""

    def capacity(self, name: str) -> int:
        """Of a name that `guess` gave, perhaps in a process that met its workers before this one."""
        models = self._fleet.models
        if name:
            return models[name].capacity if name in models else 0
        return sum(model.capacity for model in models.values())

    async def find(
        self, name: str, adapter: str, doubted: Collection[Session] = (), task: Task | None = None
    ) -> ServedModel:
        """An alias counts only for a name that no model or adapter has. Without a `task`, any model will do."""
        try:
            served = await self._wait_for(name, adapter, doubted, task)
        except NotFoundError as error:
            if error.param != "model" or (target := self._alias_target(name)) == name:
                raise
            served = await self._wait_for(target, adapter, doubted, task)
        if task and served.card.task is not task:
            raise self._wrong_task(served.card.name, served.card.task, task)
        return served

    async def version_of(self, served: ServedModel, fingerprint: str) -> ServedModel:
        """The same model and adapter, on the workers with this fingerprint. During a rollout there are several."""
        if served.card.fingerprint == fingerprint:
            return served
        for pool in self._fleet.models[served.card.name].versions():
            if pool.card.fingerprint != fingerprint:
                continue
            if not served.adapter:
                return ServedModel(pool.card, pool.members[0].text)
            if adapted := await self._adapters.find(pool, served.adapter.name):
                return adapted
        raise NotFoundError(
            f"resume.fingerprint is of a version of {served.card.name} that no worker has", param="resume.fingerprint"
        )

    def _able(self, task: Task | None) -> list[str]:
        """The models that a request which names none may be for. Without a task, it is the one that generates."""
        current, models = self._fleet.current, self._fleet.models
        able = [name for name in current if models[name].task is (task or Task.GENERATE)]
        return able if able or task else current

    def _wrong_task(self, name: str, does: Task, task: Task) -> InvalidArgumentError:
        able = [each for each in self._able(task) if each != name]
        advice = f"use {' or '.join(able)}" if able else f"no model here {_DOES[task]}"
        return InvalidArgumentError(f"model {name} {_DOES[does]}, and cannot {task}; {advice}", param="model")

    def _alias_target(self, name: str) -> str:
        """The name itself if it is no alias."""
        for alias, target in self._aliases:
            if name.startswith(alias[:-1]) if alias.endswith("*") else name == alias:
                return target
        return name

    async def _wait_for(self, name: str, adapter: str, doubted: Collection[Session], task: Task | None) -> ServedModel:
        """A model whose workers are away for now is worth waiting for. One that was never here is not."""
        since = time.monotonic()
        while True:
            poll = None
            try:
                if served := await self._find(name, adapter, doubted, task):
                    return served
            except UnavailableError:
                poll = _RETRY_SECONDS
            await self._fleet.wait(name, since, poll)

    async def _find(
        self, name: str, adapter: str, doubted: Collection[Session], task: Task | None
    ) -> ServedModel | None:
        fleet = self._fleet
        if name not in fleet.models:
            if not (fleet.settled and fleet.current) or name in fleet.loading():
                return None
            if name:
                return await self._find_unlisted(name, adapter, doubted)
            if not (name := self._only_model(task)):
                return None
        model = fleet.models[name]
        if not model.pools:
            return None
        if not adapter:
            pool = model.versions()[0]
            return ServedModel(pool.card, pool.members[0].text)
        if served := await self._adapter_of(model, adapter, doubted, "adapter"):
            return served
        listed = await _some_adapters([model])
        known = f"the adapters of {model.name} are {listed}" if listed else f"{model.name} has no adapters"
        raise NotFoundError(f"adapter {quote(adapter)} does not exist; {known}", param="adapter")

    def _only_model(self, task: Task | None) -> str:
        """Empty while one that is loading may be it."""
        able, fleet = self._able(task), self._fleet
        if len(able) > 1:
            raise InvalidArgumentError(f"model is empty; it must be one of {', '.join(able)}", param="model")
        if task and not able and fleet.loading() <= fleet.models.keys():
            others = "; ".join(f"{name} {_DOES[fleet.models[name].task]}" for name in fleet.current)
            raise InvalidArgumentError(f"no model here {_DOES[task]}: {others}", param="model")
        return able[0] if able else ""

    async def _find_unlisted(self, name: str, adapter: str, doubted: Collection[Session]) -> ServedModel | None:
        """A name that is no model's may be an adapter's."""
        models = [self._fleet.models[each] for each in self._fleet.current]
        hosts = [model for model in models if model.serves_adapters and adapter in ("", name)]
        found = [served for model in hosts if (served := await self._adapter_of(model, name, doubted, "model"))]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"model {quote(name)} is an adapter of {' and '.join(each.card.name for each in found)}; "
                "put one of those in model, and this name in adapter",
                param="model",
            )
        if found or not all(model.pools for model in hosts):
            return found[0] if found else None
        listed = await _some_adapters(hosts)
        raise NotFoundError(
            f"model {quote(name)} is not served; the models are {', '.join(self._fleet.current)}"
            + (listed and f"; the adapters are {listed}"),
            param="model",
        )

    async def _adapter_of(
        self, model: ServedName, name: str, doubted: Collection[Session], field: str
    ) -> ServedModel | None:
        if len(name) > _MAX_NAME_CHARACTERS:
            return None
        problem = None
        for pool in model.versions():
            try:
                if served := await self._adapters.find(pool, name, doubted):
                    return served
            except (InvalidArgumentError, UnavailableError) as error:
                problem = problem or error  # it may still fit another version of the model
        if isinstance(problem, InvalidArgumentError):
            raise InvalidArgumentError(str(problem), param=field)
        if problem:
            raise problem
        return None


async def _some_adapters(models: Sequence[ServedName]) -> str:
    names: list[str] = []
    total = 0
    for model in models:
        some, count = await sample_adapters([each for pool in model.versions() for each in pool.members], _MOST_LISTED)
        names, total = [*names, *some], total + count
    return some_of(names[:_MOST_LISTED], total)
