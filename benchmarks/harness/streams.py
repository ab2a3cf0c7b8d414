"""Seeded requests of many kinds, and a record of all that a client saw of each."""

import random
import time
from dataclasses import dataclass, field
from itertools import pairwise

from tokenloom.client import AsyncClient, GenerateOptions
from tokenloom.errors import TokenloomError

_WORDS = ("the", "loom", "weaves", "a", "thread", "of", "naïve", "tokens", "世界", "and", "never", "drops", "one", "🦙")
_KINDS: tuple[GenerateOptions, ...] = (
    {"temperature": 0, "logprobs": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "logprobs": 2},
    {"temperature": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logprobs": 0},
    {"temperature": 1.0, "n": 2, "logprobs": 0},
    {"temperature": 1.0, "min_p": 0.05, "stop": ["zz", "qu"], "logprobs": 0, "prompt_logprobs": 0},
)


@dataclass(frozen=True)
class Ask:
    prompt: str
    options: GenerateOptions


def varied_asks(count: int, tokens: int) -> list[Ask]:
    """The same ones each time. They ask for between half of `tokens` and all of them."""
    draw = random.Random(0)
    return [
        Ask(
            " ".join(draw.choices(_WORDS, k=draw.randint(4, 40))),
            _KINDS[seed % len(_KINDS)]
            | GenerateOptions(seed=seed, max_tokens=draw.randint(tokens // 2, tokens), ignore_eos=True),
        )
        for seed in range(count)
    ]


@dataclass
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[bytes] = field(default_factory=list)  # as sent, so that equal means equal to the bit
    finish_reasons: list[int] = field(default_factory=list)


@dataclass
class Stream:
    """Two are equal if they said the same, however it was cut into messages and whenever they came."""

    choices: dict[int, Choice] = field(default_factory=dict)
    prompt_logprobs: list[bytes] = field(default_factory=list)
    usage: tuple[int, int] | None = None
    error: str | None = None
    arrivals: list[float] = field(default_factory=list, compare=False)  # by time.monotonic

    async def read(self, client: AsyncClient, ask: Ask, cache_salt: str = "") -> None:
        options = ask.options | GenerateOptions(cache_salt=cache_salt)
        try:
            async for response in client.stream(ask.prompt, timeout=300, **options):
                self.arrivals.append(time.monotonic())
                self.prompt_logprobs += (each.SerializeToString() for each in response.prompt_logprobs)
                for delta in response.choices:
                    choice = self.choices.setdefault(delta.index, Choice())
                    choice.text += delta.text
                    choice.token_ids += delta.token_ids
                    choice.logprobs += (each.SerializeToString() for each in delta.logprobs)
                    choice.finish_reasons += [delta.finish_reason] if delta.finish_reason else []
                if response.HasField("usage"):
                    self.usage = (response.usage.prompt_tokens, response.usage.completion_tokens)
        except TokenloomError as error:
            self.error = f"{error.status}: {error}"

    def longest_pause(self, since: float) -> float:
        """Between two messages, the later of which came after `since`."""
        return max((later - earlier for earlier, later in pairwise(self.arrivals) if later > since), default=0.0)
