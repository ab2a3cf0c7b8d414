"""CTranslate2's `Generator`, which takes whole batches. This runs in the peers' environment."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from benchmarks.harness.interface import Answer, Traffic


class Peer:
    def __init__(self, folder: str, threads: int, kind: str, replicas: int) -> None:
        self._generator = ctranslate2.Generator(
            folder, compute_type=kind, inter_threads=replicas, intra_threads=threads // replicas
        )
        self._replicas = replicas
        self._vocabulary = json.loads((Path(folder) / "vocabulary.json").read_text())
        # The file has 16 bits a weight, and is converted as it loads.
        self.weight_bytes = (Path(folder) / "model.bin").stat().st_size * np.dtype(kind).itemsize / 2

    def run(self, traffic: Traffic) -> list[Answer]:
        return [answer for wave in traffic.waves() for answer in self._batch(wave)]

    def logits(self, window: Sequence[int]) -> np.ndarray:
        return np.array(self._generator.forward_batch([list(window)])).reshape(len(window), -1)

    def _batch(self, wave: Traffic) -> list[Answer]:
        prompts = [[self._vocabulary[token] for token in prompt] for prompt in wave.prompts]
        answers = [Answer(time.perf_counter()) for _ in prompts]

        def note(step: Any) -> bool:
            """True ends that sequence."""
            index = step.batch_id
            answers[index].tokens.append(time.perf_counter())
            return bool(len(answers[index].tokens) >= wave.lengths[index])

        self._generator.generate_batch(
            prompts,
            max_batch_size=-(-len(prompts) // self._replicas),
            max_length=max(wave.lengths),
            end_token=[],
            include_prompt_in_result=False,
            callback=note,
        )
        return answers
