"""A router's CPU time and peak memory for requests of a usual size, of 10 times that, and past its limits. Linux only.

The worker is a stand-in that answers at once. Exits with 1 if a cost outgrows its request, or a refusal is dear.
"""

import argparse
import asyncio
import contextlib
import http.client
import io
import itertools
import json
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.harness.processes import Node, peak_memory
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.kserve.v2 import kserve_pb2 as kserve
from tokenloom.protocol.transport import CHANNEL_OPTIONS, server_options
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.worker.v1 import worker_pb2

_MIB = 1 << 20
_FULL = 16 * _MIB - 1024  # bytes that still fit in a request
_GROWTH = 20  # for 10 times the size; quadratic work would take 100
_NOISE_SECONDS, _NOISE_BYTES = 0.02, 32 * _MIB  # memory that the allocator has kept can hide all of a usual request's
_REFUSAL_SECONDS, _REFUSAL_BYTES = 1.0, 400 * _MIB
_TEMPLATE = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
_CALL = '<tool_call>{"name": "f0", "arguments": {"text": "'  # every answer is this, and then " ab" over and over
_USER = {"role": "user", "content": "Hello"}

Send = Callable[[Node], bool]  # whether it was answered


@dataclass(frozen=True)
class Case:
    name: str
    request: Callable[[int], Send]
    usual: int | None
    past: Sequence[int] = ()


class _StandIn:
    def __init__(self, definition: str) -> None:
        tokenizer = Tokenizer.from_str(definition)
        self._call, self._filler = tokenizer.encode(_CALL).ids, tokenizer.encode(" ab").ids
        self._card = worker_pb2.ModelCard(
            name="stand-in",
            max_model_len=1 << 17,
            vocab_size=tokenizer.get_vocab_size(),
            eos_token_ids=[2],
            tokenizer=definition,
            chat_template=_TEMPLATE,
            max_batch_size=128,
            image_rule=worker_pb2.ImageRule(token="<|endoftext|>", token_id=0, tile_tokens=64, tile_size=512),
            max_images=4,
            max_image_pixels=4096 * 4096,
        )

    def session(self, request_iterator: Any, context: Any) -> Iterator[worker_pb2.Update]:
        yield worker_pb2.Update(model=self._card)
        for submit in (submit for commands in request_iterator for submit in commands.submit):
            tokens, sampling = itertools.chain(self._call, itertools.cycle(self._filler)), submit.sampling
            top = [pb.Alternative(token_id=100 + rank, logprob=-1) for rank in range(sampling.logprobs)]
            for left, token in zip(range(sampling.max_tokens, 0, -1), tokens, strict=False):
                update = worker_pb2.Update()
                scores = [pb.TokenLogprob(token_id=token, logprob=-1, top=top)] * sampling.HasField("logprobs")
                reason = pb.FINISH_REASON_LENGTH if left == 1 else None
                for each in submit.choices:
                    update.events.add(
                        key=submit.key, choice=each.index, token_ids=[token], logprobs=scores, finish_reason=reason
                    )
                yield update


def _call(method: str, data: bytes, compression: grpc.Compression | None = None) -> Send:
    def send(router: Node) -> bool:
        with grpc.insecure_channel(router.address, [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:
            call: Any = channel.unary_stream(method)
            try:
                list(call(data, timeout=120, compression=compression))
            except grpc.RpcError as error:
                if error.code().name not in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"):
                    raise
                return False
        return True

    return send


def _generate(raw: bytes = b"", compression: grpc.Compression | None = None, **fields: Any) -> Send:
    fields.setdefault("max_tokens", 1)
    data = raw + pb.GenerateRequest(**fields).SerializeToString()
    return _call("/tokenloom.v1.Inference/StreamGenerate", data, compression)


def _convert(method: str, **fields: Any) -> Send:
    return _call(f"/tokenloom.v1.Inference/{method}", getattr(pb, f"{method}Request")(**fields).SerializeToString())


def _infer(raw: bytes = b"", shape: Sequence[int] = (1,), **parameters: Any) -> Send:
    request = kserve.ModelInferRequest()
    for name, text in (("sampling_parameters", json.dumps(parameters)), ("text_input", "Hello")):
        request.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(text.encode())
    request.inputs[0].shape[:] = shape
    return _call("/inference.GRPCInferenceService/ModelInfer", raw + request.SerializeToString())


def _post(**body: Any) -> Send:
    data = json.dumps({"max_tokens": 1} | body, separators=(",", ":")).encode()

    def send(router: Node) -> bool:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", router.http_port, timeout=120)) as connection:
            connection.request("POST", "/v1/chat/completions" if "messages" in body else "/v1/completions", data)
            text = (reply := connection.getresponse()).read()
        if reply.status not in (200, 400, 413):
            raise RuntimeError(text)
        return reply.status == 200

    return send


def _schema(properties: int) -> str:
    return json.dumps({"properties": {f"p{index}": {"type": "string"} for index in range(properties)}})


def _tools(count: int) -> list[dict[str, str]]:
    return [{"name": f"f{index}", "parameters": _schema(10)} for index in range(count)]


def _history(calls: int) -> list[dict[str, Any]]:
    asked = {"role": "assistant", "tool_calls": [{"id": str(index), "name": "f"} for index in range(calls)]}
    return [_USER, asked, *({"role": "tool", "tool_call_id": str(index)} for index in reversed(range(calls)))]


def _image(pixels: int, segments: int = 0) -> Send:
    """A JPEG, with `segments` empty ones."""
    Image.new("RGB", (round(pixels**0.5),) * 2).save(file := io.BytesIO(), "JPEG")
    data = file.getvalue()[:2] + struct.pack(">HH", 0xFFE5, 2) * segments + file.getvalue()[2:]
    return _generate(messages=[_USER | {"images": [data]}])


_NEAR_MISSES = [" ab" * 80 + f"!{index}" for index in range(32)]
_EACH_USAGE = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
CASES = (
    Case("characters of a prompt", lambda n: _generate(prompt="word " * (n // 5)), 50_000, [1_000_000, _FULL]),
    Case("spaces in a row", lambda n: _generate(prompt=" " * n), 100_000, [_FULL, 2 * _FULL]),
    Case("compressed bytes", lambda n: _generate(prompt="x" * n, compression=grpc.Compression.Gzip), None, [512 << 20]),
    Case("token ids", lambda n: _generate(prompt_token_ids=[5] * n), 12_000, [_FULL]),
    Case("token ids, HTTP", lambda n: _post(prompt=[500] * n), 12_000, [_FULL // 4]),
    Case("messages", lambda n: _generate(messages=[_USER] * n), 400, [5000]),
    Case("empty messages", lambda n: _generate(b"\x2a\x00" * n), None, [_MIB // 2 - 8, _FULL // 2]),
    Case("messages, HTTP", lambda n: _post(messages=[_USER] * n), 400, [100_000, _FULL // 35]),
    Case("calls in messages", lambda n: _generate(messages=_history(n)), 200, [5000]),
    Case("tools, forced", lambda n: _generate(messages=[_USER], tools=_tools(n), tool_choice="required"), 12, [20_000]),
    Case("properties of a schema", lambda n: _generate(prompt="a", json_schema=_schema(n)), 100, [500_000]),
    Case("stop strings, HTTP", lambda n: _post(prompt="a", stop=["ab"] * n), 3, [500_000, _FULL // 5]),
    Case("biases", lambda n: _generate(prompt="a", logit_bias=dict.fromkeys(range(n), 1)), 100, [1_000_000]),
    Case("biases, HTTP", lambda n: _post(prompt="a", logit_bias=dict.fromkeys(range(n), 1)), 100, [500_000, 1_400_000]),
    Case("biases, KServe", lambda n: _infer(logit_bias=dict.fromkeys(range(n), 1)), 100, [80_000, 1_000_000]),
    Case("tensors, KServe", lambda n: _infer(b"\x2a\x00" * n), None, [_FULL // 2]),
    Case("dimensions, KServe", lambda n: _infer(shape=[1] * n), None, [_FULL]),
    Case("choices", lambda n: _generate(prompt="a", n=n, max_tokens=100), 12, [2**31 - 1]),
    Case("prompts, HTTP", lambda n: _post(prompt=["a"] * n, max_tokens=2, **_EACH_USAGE), 200, [500_000]),
    Case("tokens near 32 stop strings", lambda n: _generate(prompt="a", stop=_NEAR_MISSES, max_tokens=n), 1000),
    Case("tokens of a tool call", lambda n: _generate(messages=[_USER], tools=_tools(1), max_tokens=n), 1000),
    Case("scored tokens, HTTP", lambda n: _post(prompt="a", logprobs=20, max_tokens=n), 500),
    Case("characters to tokenize", lambda n: _convert("Tokenize", prompt="word " * (n // 5)), 30_000, [1_000_000]),
    Case("ids to detokenize", lambda n: _convert("Detokenize", token_ids=[100] * n), 6000, [_FULL]),
    Case("pixels of an image", _image, 1_600_000, [8192 * 8192]),
    Case("segments of an image", lambda n: _image(100, n), 1000, [_FULL // 4 - 1000]),
)


def _used(router: Node) -> tuple[float, int]:
    """CPU seconds and peak bytes so far, with the grammar compilers."""
    seconds, peak = 0.0, 0
    for process in (router.process, *router.process.children()):
        seconds += time.clock_gettime(~process.pid << 3 | 2)  # what clock_getcpuclockid gives
        peak += peak_memory(process.pid)
    return seconds, peak


def _measure(case: Case, worker: str) -> bool:
    """Prints its row. Each case has a new router and grows, since a peak never falls."""
    with Node("router", "--worker", worker) as router:
        asyncio.run(router.ready())
        (case.request(case.usual // 10 + 1) if case.usual else _generate(prompt="a"))(router)
        for process in (router.process, *router.process.children()):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak of loading the tokenizer
        idle = _used(router)[1]

        def cost(size: int, answered: bool) -> tuple[float, int]:
            send = case.request(size)
            before = _used(router)[0]
            if send(router) != answered:
                raise SystemExit(f"{size} {case.name} should have been {'answered' if answered else 'refused'}")
            seconds, peak = _used(router)
            return seconds - before, max(0, peak - idle)

        answers = [cost(case.usual * times, True) for times in (1, 10)] if case.usual else []
        refusals = [cost(size, False) for size in case.past]
    passed, cells = True, [""] * 3
    if answers:
        (seconds, memory), (more_seconds, more_memory) = answers
        passed = more_seconds <= _GROWTH * seconds + _NOISE_SECONDS and more_memory <= _GROWTH * memory + _NOISE_BYTES
        cells[:2] = (_cell(*each) for each in answers)
    if refusals:
        seconds, memory = max(each[0] for each in refusals), refusals[-1][1]
        passed &= seconds <= _REFUSAL_SECONDS and memory <= _REFUSAL_BYTES
        cells[2] = _cell(seconds, memory)
    print(f"| {case.name} | {case.usual or ''} | {' | '.join(cells)} | {'ok' if passed else 'FAILED'} |", flush=True)
    return passed


def _cell(seconds: float, memory: int) -> str:
    return f"{1000 * seconds:.0f} ms, {memory / _MIB:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose name has one of these")
    words = parser.parse_args().words or [""]
    server = grpc.server(ThreadPoolExecutor(4), options=server_options(-1))
    stand_in = _StandIn(Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).read_text())
    session = grpc.stream_stream_rpc_method_handler(
        stand_in.session, worker_pb2.Commands.FromString, worker_pb2.Update.SerializeToString
    )
    service = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Session": session})])
    worker = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    print("| size in | usual size | costs | 10 times that | dearest refusal | |\n|---|--:|--:|--:|--:|---|")
    try:
        passed = [_measure(case, worker) for case in CASES if any(word in case.name for word in words)]
    finally:
        server.stop(None)
    sys.exit(not all(passed))
