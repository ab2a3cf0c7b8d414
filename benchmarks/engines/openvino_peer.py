"""OpenVINO GenAI, stepped in process. This runs in the peers' environment."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.harness.interface import Answer, Timetable, Traffic

_CACHE_GB = 1  # made at once, so that no run pays for its growth


class Peer:
    def __init__(
        self, folder: str, threads: int, cache: str, step_tokens: int, prefixes: bool = False, lookup: int = 0
    ) -> None:
        """Without `step_tokens` it is the stateful pipeline, which takes one request at a time."""
        self._model, self._lookup, self._paged = Path(folder) / "openvino_model.xml", lookup, bool(step_tokens)
        self.weight_bytes = self._model.with_suffix(".bin").stat().st_size
        self._properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": cache}
        self._keys = itertools.count()
        if not self._paged:
            self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **self._properties)
            return
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = _CACHE_GB, step_tokens
        scheduler.enable_prefix_caching = prefixes
        properties = self._properties | ({"prompt_lookup": True} if lookup else {})
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def run(self, traffic: Traffic) -> list[Answer]:
        requests = [
            (openvino.Tensor(np.array([prompt], np.int64)), self._config(length))
            for prompt, length in zip(traffic.prompts, traffic.lengths, strict=True)
        ]
        if not self._paged:
            return [self._alone(*request) for request in requests]
        answers: list[Answer] = []
        running: list[tuple[Any, Answer]] = []
        timetable = Timetable(traffic)
        while running or not timetable.is_over:
            for index, arrived in timetable.due(len(running)):
                answers.append(Answer(arrived))
                running.append((self._pipeline.add_request(next(self._keys), *requests[index]), answers[-1]))
            self._pipeline.step()
            for handle, answer in running:
                while handle.can_read():
                    answer.note(sum(len(each.generated_ids) for each in handle.read().values()))
            running = [each for each in running if each[0].get_status() == genai.GenerationStatus.RUNNING]
        return answers

    def logits(self, window: Sequence[int]) -> np.ndarray:
        if not hasattr(self, "_scorer"):  # the pipelines give no logits
            self._scorer = openvino.compile_model(self._model, "CPU", self._properties).create_infer_request()
        self._scorer.reset_state()
        ids = np.array([window], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(window))[None]}
        return np.array(self._scorer.infer(inputs | {"beam_idx": np.zeros(1, np.int32)})["logits"][0])

    def _config(self, length: int) -> Any:
        config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True, do_sample=False)
        if self._lookup:
            config.num_assistant_tokens, config.max_ngram_size = self._lookup, 3
        return config

    def _alone(self, prompt: Any, config: Any) -> Answer:
        """No streamer, which would cost it time: the tokens are spread evenly after the first."""
        sent = time.perf_counter()
        result = self._pipeline.generate(prompt, config)
        first, last = sent + result.perf_metrics.get_ttft().mean / 1000, time.perf_counter()
        return Answer(sent, np.linspace(last, first, len(result.tokens[0]))[::-1].tolist())
