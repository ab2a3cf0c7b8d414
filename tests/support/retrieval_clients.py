"""Embedding and reranking as each client's own docs write it. It runs in the clients' environment.

`retrieval_clients.py CLIENT URL` prints what each way to use that client got for QUERY and TEXTS.
"""

import json
import sys

QUERY, TEXTS = "cats", ["Dogs bark.", "Cats purr.", "Fish swim, and say nothing at all."]


def refusal(call):
    try:
        return call()
    except Exception as error:
        return str(error)


def langchain(url):
    from langchain_openai import OpenAIEmbeddings

    def embeddings(**settings):
        return OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="none", **settings)

    advised = embeddings(check_embedding_ctx_length=False)
    truncating = embeddings(check_embedding_ctx_length=False, model_kwargs={"extra_body": {"truncate": True}})
    return {
        "defaults": refusal(lambda: embeddings().embed_documents(TEXTS)),
        "advised": [advised.embed_query(QUERY), *advised.embed_documents(TEXTS)],
        "long": truncating.embed_query("x" * 1000),
    }


def cohere(url):
    import cohere

    first, second = (kind(api_key="none", base_url=url) for kind in (cohere.Client, cohere.ClientV2))
    asked = {"model": "reranker", "query": QUERY, "top_n": 2}
    older = first.rerank(**asked, documents=[{"text": text} for text in TEXTS], return_documents=True)
    newer = second.rerank(**asked, documents=TEXTS, max_tokens_per_doc=4096)
    return {
        "v1": [(each.index, each.relevance_score, each.document.text) for each in older.results],
        "v2": [(each.index, each.relevance_score, TEXTS[each.index]) for each in newer.results],
        "long": refusal(lambda: second.rerank(**asked, documents=["x" * 1000])),
    }


def litellm(url):
    """Jina has no SDK for its reranker, so this stands for its clients."""
    import litellm

    def ranked(provider):
        asked = {"query": QUERY, "documents": TEXTS, "top_n": 2, "api_base": url, "api_key": "none"}
        results = litellm.rerank(model=f"{provider}/reranker", **asked).results
        return [(each["index"], each["relevance_score"], each["document"]["text"]) for each in results]

    vectors = litellm.embedding(model="openai/embedder", input=TEXTS, api_base=f"{url}/v1", api_key="none").data
    return {"jina": ranked("jina_ai"), "cohere": ranked("cohere"), "vectors": [each["embedding"] for each in vectors]}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
