"""vLLM's engine, stepped in process. This runs in vLLM's environment."""

import itertools
import time
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from benchmarks.harness.interface import Answer, Traffic


class Peer:
    def __init__(self, folder: str, dtype: str, prefixes: bool, lookup: int, context: int) -> None:
        drafts = {"method": "ngram", "num_speculative_tokens": lookup, "prompt_lookup_max": 3} if lookup else None
        model = LLM(
            folder,
            dtype=dtype,
            max_model_len=context,
            enable_prefix_caching=prefixes,
            speculative_config=drafts,
            skip_tokenizer_init=True,
        )
        self._engine, self._keys = model.llm_engine, map(str, itertools.count())
        # It repacks its weights, and frees what it loaded. So these are the files' bytes.
        stored = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        self.weight_bytes = stored * (2 if dtype == "float32" else 1)

    def run(self, traffic: Traffic) -> list[Answer]:
        answers: dict[str, Answer] = {}
        waiting = zip(traffic.prompts, traffic.lengths, strict=True)
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}

        def send(count: int) -> None:
            for prompt, length in itertools.islice(waiting, count):
                answers[key := next(self._keys)] = Answer(time.perf_counter())
                self._engine.add_request(key, {"prompt_token_ids": prompt}, SamplingParams(max_tokens=length, **greedy))

        send(traffic.in_flight)
        while self._engine.has_unfinished_requests():
            for output in (outputs := self._engine.step()):
                answers[output.request_id].note(len(output.outputs[0].token_ids))
                answers[output.request_id].cached = output.num_cached_tokens
            send(sum(output.finished for output in outputs))
        return list(answers.values())
