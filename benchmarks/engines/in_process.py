"""tokenloom's engine in this process. It needs no router, and none of the serving libraries."""

import itertools
import time

from benchmarks.harness.interface import Answer, Traffic
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.startup.engine import start_engine


class InProcess:
    def __init__(self, options: EngineOptions) -> None:
        self.engine = start_engine(options)
        self.device = self.engine.runner.stage.device
        self.weight_bytes: float = sum(self.engine.weight_bytes)
        self._keys = itertools.count()

    def add(self, request: TokenRequest) -> int:
        """Returns the key that its events will have."""
        self.engine.add(key := next(self._keys), request)
        return key

    def run(self, traffic: Traffic) -> list[Answer]:
        answers: dict[int, Answer] = {}
        waiting = zip(traffic.prompts, traffic.lengths, strict=True)

        def send(count: int) -> None:
            for prompt, length in itertools.islice(waiting, count):
                answer = Answer(time.perf_counter())
                answers[self.add(TokenRequest(prompt, Sampling(max_tokens=length, temperature=0)))] = answer

        send(traffic.in_flight)
        while (events := self.engine.step()) is not None:
            for event in events:
                if event.error:
                    raise RuntimeError(event.error)
                answers[event.key].note(len(event.token_ids))
            send(sum(event.finish_reason is not None for event in events))
        return list(answers.values())
