"""The messages of `Embed` and `Rerank`."""

from google.protobuf.wrappers_pb2 import BytesValue

from tokenloom.protocol.request import RetrievalRequest
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_router.pipeline.pooling import Pooled


def embed_request(message: pb.EmbedRequest) -> RetrievalRequest:
    return RetrievalRequest(**{field.name: value for field, value in message.ListFields()})


def rerank_request(message: pb.RerankRequest) -> RetrievalRequest:
    given = {field.name: value for field, value in message.ListFields() if field.name not in ("query", "documents")}
    return RetrievalRequest(**given, query=message.query, texts=message.documents, field="documents")


async def embed_response(answer: Pooled) -> pb.EmbedResponse:
    response = pb.EmbedResponse(usage=pb.Usage(prompt_tokens=answer.prompt_tokens), request_id=answer.request_id)
    async for vector in answer.vectors():
        # On the wire, packed floats are bytes. So no Python float is made.
        response.embeddings.add().MergeFromString(BytesValue(value=vector).SerializeToString())
    return response


def rerank_response(answer: Pooled, top_n: int | None) -> pb.RerankResponse:
    results = [pb.RerankResult(index=index, relevance_score=score) for index, score in answer.ranking(top_n)]
    usage = pb.Usage(prompt_tokens=answer.prompt_tokens)
    return pb.RerankResponse(results=results, usage=usage, request_id=answer.request_id)
