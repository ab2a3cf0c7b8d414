"""The bodies of the requests to embed and to rerank."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import RetrievalRequest
from tokenloom_router.frontends.http.json_body import Int32, Json

# Other servers' settings that would change the answer, each with the values at which it does nothing.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("messages", "output_dimension", "max_tokens_per_query", "normalize", "normalized"), ()),
    **dict.fromkeys(("use_activation", "activation", "add_special_tokens"), (True,)),
    **dict.fromkeys(("raw_scores", "late_chunking", "return_multivector", "return_embeddings"), (False,)),
    **dict.fromkeys(("adapter", "chat_template"), ("",)),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float", ["float"])),
    **dict.fromkeys(("truncation_direction", "truncation_side"), ("right", "Right")),
    "chat_template_kwargs": ({},),
    "embed_dtype": ("float32",),
    "embedding_types": (["float"],),
    "endianness": ("native", "little"),
    "max_chunks_per_doc": (1,),
    "rank_fields": (["text"], []),
}


class Common(Struct, kw_only=True):
    model: str = ""
    prompt: str | None = None
    prompt_name: str | None = None
    instruction: str | None = None  # this and the next two are other servers' ways to choose a prompt
    input_type: str | None = None
    task: str | None = None
    truncate: bool | Literal["END", "NONE"] = False
    truncation: bool = False  # Jina's name, when it reranks
    truncate_prompt_tokens: Int32 | None = None  # vLLM's; -1 is the context
    priority: Int32 = 0
    request_id: str = ""

    def settings(self) -> Json:
        for field in ("instruction", "input_type", "task"):
            if getattr(self, field):
                problem = f"{field} is set, and this server cannot honour it; use prompt_name or prompt"
                raise InvalidArgumentError(problem, param=field)
        limit = self.truncate_prompt_tokens
        return {name: getattr(self, name) for name in ("model", "prompt", "prompt_name", "priority", "request_id")} | {
            "truncate": self.truncate in (True, "END") or self.truncation or limit is not None,
            "truncate_prompt_tokens": None if limit == -1 else limit,
        }


class Embeddings(Common, kw_only=True):
    input: str | list[Any]
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def request(self) -> RetrievalRequest:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if (index := next((place for place, text in enumerate(texts) if not isinstance(text, str)), None)) is None:
            return RetrievalRequest(**self.settings(), texts=texts, field="input", dimensions=self.dimensions)
        if isinstance(texts[index], int | list):  # nothing tells whose they are, and a guess would give wrong vectors
            raise InvalidArgumentError(
                "input has token ids, which may be another tokenizer's; send text. "
                "For LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
                param="input",
            )
        raise InvalidArgumentError(f"input[{index}] is not a string", param=f"input[{index}]")


class Document(Struct):
    text: str


class Rerank(Common, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Int32 | None = None
    top_k: Int32 | None = None  # Voyage's name
    max_tokens_per_doc: Int32 | None = None
    return_documents: bool | None = None

    def request(self) -> RetrievalRequest:
        return RetrievalRequest(
            **self.settings(),
            query=self.query,
            texts=[each if isinstance(each, str) else each.text for each in self.documents],
            field="documents",
            top_n=self.top_k if self.top_n is None else self.top_n,
            max_tokens_per_doc=self.max_tokens_per_doc,
        )
