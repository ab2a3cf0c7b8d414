"""transformers' `generate`, on one padded batch after another."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.harness.interface import Answer, Traffic


class _Clock:
    """A streamer. It is given the prompts, and then each step's tokens."""

    def __init__(self, rows: int) -> None:
        self.times: list[float] = []
        self._rows, self._begun = rows, False

    def put(self, tokens: torch.Tensor) -> None:
        self.times += [time.perf_counter()] * (tokens.numel() // self._rows * self._begun)
        self._begun = True

    def end(self) -> None:
        pass


class Generator:
    """`options` go to `generate`. A static cache has it compile its decode step."""

    def __init__(self, model: Any, adapters: Sequence[str] = (), **options: Any) -> None:
        self._model, self._adapters, self._options = model, list(adapters), {"do_sample": False, **options}
        self._shapes: set[tuple[int, ...]] = set()
        model.generation_config.eos_token_id = None
        self.weight_bytes: float = sum({each.data_ptr(): each.nbytes for each in model.state_dict().values()}.values())

    @torch.inference_mode()
    def run(self, traffic: Traffic) -> list[Answer]:
        answers = []
        for wave in traffic.waves():
            width, clock = max(map(len, wave.prompts)), _Clock(len(wave.prompts))
            ids = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in wave.prompts])
            ids, length = ids.to(self._model.device), max(wave.lengths)
            inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), **self._options}
            inputs |= {"adapter_names": self._adapters[: len(ids)]} if self._adapters else {}
            if inputs.get("cache_implementation") == "static" and (*ids.shape, length) not in self._shapes:
                self._shapes.add((*ids.shape, length))
                self._model.generate(**inputs, max_new_tokens=length)  # compiles, and is not timed
            sent = time.perf_counter()
            self._model.generate(**inputs, max_new_tokens=length, streamer=clock)
            answers += [Answer(sent, clock.times[:length]) for length in wave.lengths]
        return answers

    @torch.inference_mode()
    def logits(self, window: Sequence[int]) -> np.ndarray:
        return np.asarray(self._model(torch.tensor([window])).logits[0].float())


class Peer(Generator):
    def __init__(self, folder: str, threads: int, dtype: str, nf4: bool, lookup: int) -> None:
        torch.set_num_threads(threads)
        # Double quantization would only add to its work.
        bits = nf4 and transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options: dict[str, Any] = {"quantization_config": bits, "device_map": "cpu"} if bits else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
        super().__init__(model, prompt_lookup_num_tokens=lookup or None)
