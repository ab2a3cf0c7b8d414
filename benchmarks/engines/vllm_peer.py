"""vLLM's engine, stepped in process. This runs in vLLM's environment."""

import itertools
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from benchmarks.harness.interface import Answer, Timetable, Traffic


class Peer:
    def __init__(
        self, folder: str, dtype: str, prefixes: bool, lookup: int, context: int, step_tokens: int | None
    ) -> None:
        drafts = {"method": "ngram", "num_speculative_tokens": lookup, "prompt_lookup_max": 3} if lookup else None
        model = LLM(
            folder,
            dtype=dtype,
            max_model_len=context,
            enable_prefix_caching=prefixes,
            speculative_config=drafts,
            skip_tokenizer_init=True,
            **({"max_num_batched_tokens": step_tokens, "max_num_seqs": step_tokens} if step_tokens else {}),
        )
        self._engine, self._keys = model.llm_engine, map(str, itertools.count())
        # It repacks its weights, and frees what it loaded. So these are the files' bytes.
        stored = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        self.weight_bytes = stored * (2 if dtype == "float32" else 1)

    def run(self, traffic: Traffic) -> list[Answer]:
        answers: dict[str, Answer] = {}
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        timetable, running = Timetable(traffic), 0
        while running or not timetable.is_over:
            for index, arrived in timetable.due(running):
                answers[key := next(self._keys)] = Answer(arrived)
                sampling = SamplingParams(max_tokens=traffic.lengths[index], **greedy)
                self._engine.add_request(key, {"prompt_token_ids": traffic.prompts[index]}, sampling)
                running += 1
            for output in self._engine.step():
                answers[output.request_id].note(len(output.outputs[0].token_ids))
                answers[output.request_id].cached = output.num_cached_tokens
                running -= output.finished
        return list(answers.values())
