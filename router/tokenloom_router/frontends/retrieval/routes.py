"""The paths that embed and rerank."""

from collections.abc import Mapping
from functools import partial

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom_router.frontends.http.app import Route
from tokenloom_router.frontends.http.exchange import Exchange, openai_error
from tokenloom_router.frontends.http.json_body import Json, parse
from tokenloom_router.frontends.retrieval import bodies
from tokenloom_router.pipeline.pipeline import Pipeline


class RetrievalRoutes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.table: Mapping[str, Route] = {
            "/v1/embeddings": Route("POST", self._embeddings, body=bodies.Embeddings),
            "/v1/rerank": Route(
                "POST", partial(self._rerank, return_documents=True), _rerank_error, body=bodies.Rerank
            ),
            "/v2/rerank": Route(
                "POST", partial(self._rerank, return_documents=False), _rerank_error, body=bodies.Rerank
            ),
        }

    async def _embeddings(self, exchange: Exchange) -> None:
        with self._pipeline.reading(exchange.caller):
            body, _ = parse(await exchange.body(), bodies.Embeddings, bodies.UNSUPPORTED)
            request = body.request()
        answer, data = await self._pipeline.pool(request, exchange.caller), list[msgspec.Raw]()
        async for vector in answer.vectors():  # msgspec spells bytes in base64
            embedding = vector if body.encoding_format == "base64" else memoryview(vector).cast("f").tolist()
            entry = {"object": "embedding", "index": len(data), "embedding": embedding}
            data.append(msgspec.Raw(msgspec.json.encode(entry)))
        usage = _usage(answer.prompt_tokens)
        await exchange.json({"object": "list", "model": answer.model, "data": data, "usage": usage})

    async def _rerank(self, exchange: Exchange, return_documents: bool) -> None:
        """One answer serves both dialects, since each client skips the other's fields."""
        with self._pipeline.reading(exchange.caller):
            body, _ = parse(await exchange.body(), bodies.Rerank, bodies.UNSUPPORTED)
            request = body.request()
        answer = await self._pipeline.pool(request, exchange.caller)
        shown = return_documents if body.return_documents is None else body.return_documents
        results = [
            {
                "index": index,
                "relevance_score": score,
                **({"document": {"text": request.texts[index]}} if shown else {}),
            }
            for index, score in answer.ranking(request.top_n)
        ]
        counts = {"usage": _usage(answer.prompt_tokens), "meta": {"tokens": {"input_tokens": answer.prompt_tokens}}}
        await exchange.json({"id": answer.request_id, "model": answer.model, "results": results, **counts})


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _rerank_error(error: TokenloomError, status: int) -> Json:
    """Cohere's clients look for `message`, and Jina's for `detail`."""
    body = openai_error(error, status)
    return body | dict.fromkeys(("message", "detail"), body["error"]["message"])
