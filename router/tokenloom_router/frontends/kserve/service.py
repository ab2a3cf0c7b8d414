"""`inference.GRPCInferenceService`."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from importlib import metadata
from typing import Any

from tokenloom.errors import NotFoundError, UnavailableError, quote, some_of
from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom.kserve.v2.kserve_pb2_grpc import GRPCInferenceServiceServicer
from tokenloom.serving.health import Health
from tokenloom_router.frontends.grpc.calls import caller_of, statuses
from tokenloom_router.frontends.kserve import tensors
from tokenloom_router.frontends.kserve.inference import infer
from tokenloom_router.frontends.kserve.statistics import statistics
from tokenloom_router.frontends.kserve.stream import RequestStream
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline.pipeline import Pipeline

_MOST_LISTED = 20


class KServeService(GRPCInferenceServiceServicer):
    """Like gRPC health, the three calls about the server itself need no API key."""

    def __init__(self, pipeline: Pipeline, metrics: RouterMetrics, health: Health) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._health = health

    async def ServerLive(self, request: pb.ServerLiveRequest, context: Any) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: pb.ServerReadyRequest, context: Any) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._health.ready)

    async def ServerMetadata(self, request: pb.ServerMetadataRequest, context: Any) -> pb.ServerMetadataResponse:
        response = pb.ServerMetadataResponse(name="tokenloom", extensions=["model_configuration", "statistics"])
        with contextlib.suppress(metadata.PackageNotFoundError):  # in a bare checkout
            response.version = metadata.version("tokenloom")
        return response

    async def ModelReady(self, request: pb.ModelReadyRequest, context: Any) -> pb.ModelReadyResponse:
        async with statuses(context):
            try:
                await self._find(request.name, request.version, context)
            except (NotFoundError, UnavailableError):
                return pb.ModelReadyResponse(ready=False)
            return pb.ModelReadyResponse(ready=self._health.ready)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest, context: Any) -> pb.ModelMetadataResponse:
        async with statuses(context):
            model = await self._find(request.name, request.version, context)
            return tensors.metadata(request.name or model)

    async def ModelConfig(self, request: pb.ModelConfigRequest, context: Any) -> pb.ModelConfigResponse:
        async with statuses(context):
            model = await self._find(request.name, request.version, context)
            return pb.ModelConfigResponse(config=tensors.config(request.name or model))

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest, context: Any) -> pb.ModelStatisticsResponse:
        async with statuses(context):
            if not request.name:
                models = dict.fromkeys((await self._names(context)).values())
                return pb.ModelStatisticsResponse(model_stats=await self._statistics(models))
            [found] = await self._statistics([await self._find(request.name, request.version, context)])
            found.name = request.name  # an adapter has its model's
            return pb.ModelStatisticsResponse(model_stats=[found])

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest, context: Any) -> pb.RepositoryIndexResponse:
        async with statuses(context):
            response = pb.RepositoryIndexResponse()
            for name in await self._names(context):
                response.models.add(name=name, version=tensors.VERSION, state="READY")
            return response

    async def ModelInfer(self, request: pb.ModelInferRequest, context: Any) -> pb.ModelInferResponse:
        responses = []

        async def keep(response: pb.ModelInferResponse) -> None:
            responses.append(response)

        async with statuses(context):
            await infer(self._pipeline, request, caller_of(context), keep, can_stream=False)
            return responses[0]

    async def ModelStreamInfer(self, request_iterator: AsyncIterator[pb.ModelInferRequest], context: Any) -> None:  # type: ignore[override]
        async with statuses(context):
            await RequestStream(self._pipeline, context).serve(request_iterator)

    async def _statistics(self, models: Iterable[str]) -> list[pb.ModelStatistics]:
        families = await self._metrics.families()
        return [statistics(families, each, await self._metrics.last_answer(each)) for each in models]

    async def _names(self, context: Any) -> dict[str, str]:
        """Every name that has a ready worker that generates, with its model: the models, then their adapters."""
        listed = await self._pipeline.list_models(caller_of(context))
        versions = [(workers, adapters) for workers, adapters in listed if not workers[0].card.pooling]
        names = {workers[0].card.name: workers[0].card.name for workers, _ in versions}
        for workers, adapters in versions:
            for adapter in adapters:
                names.setdefault(adapter, workers[0].card.name)
        return names

    async def _find(self, name: str, version: str, context: Any) -> str:
        """The model that has this name, or an adapter of this name. Unlike a request, it waits for no worker."""
        names = await self._names(context)
        tensors.check_version(version)
        if not names:
            raise UnavailableError("no worker is ready")
        if not name and len(models := set(names.values())) == 1:
            return models.pop()
        if name not in names:
            known = some_of(list(names)[:_MOST_LISTED], len(names))
            raise NotFoundError(f"model {quote(name)} is not served; the names are {known}", param="model")
        return names[name]
