"""The stand-in worker with a model that follows a script, so that a test knows the answer: run it as `tokenloom`.

It says what the last `say()` in its prompt holds, or the whole prompt in hex for ECHO. With neither it is an agent:
it calls `weather` for Oslo, and once a result has come it repeats that. It thinks first unless thinking is off.
With WAIT in its prompt it takes a second over its first token, and with FAIL it fails after its last.
"""

import itertools
import operator
import re
import sys
import time
from dataclasses import replace

from tests.support import stand_in_worker
from tests.support.fleets import stand_in
from tests.support.tokenizers import EOS, byte_level
from tokenloom.cli.main import main
from tokenloom.protocol.tokens import FinishReason, TokenEvent

ECHO, WAIT, FAIL = "ECHO!", "WAIT!", "FAIL!"
THOUGHT = "Let me see."
# Qwen3's layout, except that every turn keeps its reasoning.
TEMPLATE = (
    "{% if tools %}[tools]\n{{ tools | tojson }}\nCall one in <tool_call></tool_call>.{{ eos_token }}{% endif %}"
    "{% if documents %}[documents]\n{{ documents | tojson }}{{ eos_token }}{% endif %}"
    "{% if mood %}[mood]\n{{ mood }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_TOKENIZER = byte_level()
_TOKENS_PER_STEP = 5


def scripted(*arguments, **options):
    return stand_in(*arguments, step=0, program=(sys.executable, "-m", __name__), **options)


def say(text):
    return f"SAY{text.encode().hex()}."


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def _answer(prompt):
    if ECHO in prompt:
        return prompt.encode().hex()
    if said := re.findall(r"SAY([0-9a-f]*)\.", prompt):
        return bytes.fromhex(said[-1]).decode()
    thought = "" if prompt.endswith("</think>\n\n") else f"<think>\n{THOUGHT}\n</think>\n\n"
    if results := re.findall(r"\[tool\]\n(.*?)</s>", prompt, re.DOTALL):
        return f"{thought}It is {results[-1]}."
    return thought + (calling("weather", '{"city": "Oslo"}') if "[tools]" in prompt else "Hello.")


class _Engine(stand_in_worker._Engine):
    def __init__(self, options):
        super().__init__(options)
        self.card = replace(self.card, chat_template=TEMPLATE)
        self._previous = []

    def add(self, key, request):
        prompt = _TOKENIZER.decode(request.prompt, skip_special_tokens=False)
        tokens = [*_TOKENIZER.encode(_answer(prompt), add_special_tokens=False).ids, EOS][: request.sampling.max_tokens]
        cached = sum(itertools.takewhile(bool, map(operator.eq, self._previous, request.prompt[:-1])))
        self._previous = list(request.prompt)
        size = len(tokens) if ECHO in prompt else _TOKENS_PER_STEP
        for index in request.choices:
            events = [TokenEvent(key, index, tokens[at : at + size]) for at in range(0, len(tokens), size)]
            events[0] = replace(events[0], cached_tokens=cached)
            ending = FinishReason.STOP if tokens[-1] == EOS else FinishReason.LENGTH
            if FAIL in prompt:
                events.append(TokenEvent(key, index, error="the script says so"))
            else:
                events[-1] = replace(events[-1], finish_reason=ending)
            self._choices[0, key, index] = time.monotonic() + (WAIT in prompt), events

    def step(self):
        if not self._choices:
            return None
        time.sleep(0.002)
        events = [rest.pop(0) for start, rest in self._choices.values() if start <= time.monotonic()]
        self._choices = {at: choice for at, choice in self._choices.items() if choice[1]}
        return events


if __name__ == "__main__":
    from tokenloom_worker.server import process as server

    server._load = lambda options, *_: _Engine(options)
    main()
