"""A process that translates and compiles grammars, so that one which takes too long or crashes harms nothing else.

It reads a line of JSON for each, `[field, source]`, and writes one: `[grammar, null]` or `[null, what is wrong]`.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from llguidance import LLMatcher, grammar_from

from tokenloom_router.text.json_layout import LAYOUT

_STACK = 1 << 20  # well below a worker's, so that what gets through here cannot overflow there

_EXACT = {"lenient": False, "coerce_one_of": False}


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _translate(field: str, source: str) -> str:
    if field == "regex":
        grammar = LLMatcher.grammar_from_regex(source)
    elif field == "json_schema":
        try:
            schema = json.loads(source, parse_constant=_not_json)
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        if schema is not True and not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object, or true")
        text = "{}" if schema is True else source
        grammar = LLMatcher.grammar_from_json_schema(text, LAYOUT, _EXACT)  # type: ignore[arg-type]
    else:
        grammar = grammar_from("grammar", source)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise ValueError(messages[0])
    return grammar


def main(seconds: float, memory: int) -> None:
    """The seconds are of CPU time, so that load refuses no grammar."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    threading.stack_size(_STACK)
    thread = ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, also inside the library
        try:
            outcome: list[str | None] = [thread.submit(_translate, *json.loads(line)).result(), None]
        except RecursionError:
            outcome = [None, "it is nested too deeply"]
        except ValueError as error:
            outcome = [None, str(error)]
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
