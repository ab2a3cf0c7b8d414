"""Times one peer, from texts to vectors: `python -m` this, a file with its job and one for the result.

It runs in the peers' environment. Texts are sorted by length, so that a batch has little padding.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import tokenizers

Embed = Callable[[Sequence[str]], Any]
Forward = Callable[[dict[str, Any]], Any]


def _sentence_transformers(job: dict[str, Any]) -> Iterator[tuple[str, Embed]]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(job["threads"])
    model = SentenceTransformer(job["folder"], device="cpu")
    for size in (32, 4):
        yield f"float32, batches of {size}", partial(model.encode, batch_size=size)
    if torch.cpu.get_capabilities().get("avx512_bf16"):  # elsewhere it is several times slower
        yield "bfloat16, batches of 16", partial(SentenceTransformer(job["folder"]).bfloat16().encode, batch_size=16)


def _onnx(job: dict[str, Any], streams: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"] // streams
    session = onnxruntime.InferenceSession(f"{job['export']}/model.onnx", options, ["CPUExecutionProvider"])
    types = {each.name: np.int32 if "int32" in each.type else np.int64 for each in session.get_inputs()}
    return lambda inputs: session.run(None, {name: each.astype(types[name]) for name, each in inputs.items()})[0]


def _openvino(job: dict[str, Any], streams: int) -> Forward:
    import openvino

    properties = {"INFERENCE_NUM_THREADS": job["threads"], "NUM_STREAMS": streams}
    model, free = openvino.compile_model(f"{job['export']}/model.xml", "CPU", properties), SimpleQueue[Any]()
    for _ in range(streams):
        free.put(model.create_infer_request())

    def forward(inputs: dict[str, Any]) -> Any:
        request = free.get()
        try:
            return request.infer(inputs)[0]
        finally:
            free.put(request)

    return forward


def _embed(tokenizer: Any, forward: Forward, size: int, pool: ThreadPoolExecutor | None, texts: Sequence[str]) -> Any:
    encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([-len(ids) for ids in encoded])

    def embed_batch(first: int) -> Any:
        rows = [encoded[index] for index in order[first : first + size]]
        mask = np.arange(len(rows[0])) < np.array([len(row) for row in rows])[:, None]
        ids = np.ones(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        hidden = forward({"input_ids": ids, "attention_mask": mask.astype(np.int64)})
        sums = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return np.concatenate(list((pool.map if pool else map)(embed_batch, range(0, len(texts), size))))[order.argsort()]


def _exported(job: dict[str, Any]) -> Iterator[tuple[str, Embed]]:
    """All threads on one batch, and then a batch for each thread."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{job['folder']}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(job["longest"])
    load, threads = _onnx if job["engine"] == "ONNX Runtime" else _openvino, job["threads"]
    yield "batches of 8", partial(_embed, tokenizer, load(job, 1), 8, None)
    forward, pool = load(job, threads), ThreadPoolExecutor(threads)
    for size in (1, 4):
        yield f"{threads} streams, batches of {size}", partial(_embed, tokenizer, forward, size, pool)


def _seconds(embed: Embed, texts: Sequence[str]) -> tuple[float, Any]:
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, vectors


def measure(job: dict[str, Any]) -> dict[str, Any]:
    """Its best run of all, and its best settings' median for one query."""
    runs, queries = [], []
    for settings, embed in (_exported if job["export"] else _sentence_transformers)(job):
        embed(job["texts"][:2])
        if "streams" not in settings:
            queries.append(statistics.median(_seconds(embed, [query])[0] for query in job["queries"]))
        runs.append((*_seconds(embed, job["texts"]), settings, embed))
    seconds, vectors, settings, embed = min(runs, key=lambda run: run[0])
    seconds = min([seconds, *(_seconds(embed, job["texts"])[0] for _ in range(job["repeats"]))])
    wanted = vectors if job["export"] else runs[0][1]  # sentence-transformers in float32 is everyone's oracle
    return {"seconds": seconds, "query": min(queries), "settings": settings, "vectors": wanted.tolist()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()))))
