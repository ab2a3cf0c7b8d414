"""Published chat templates, from trl and llama.cpp, each around a small tokenizer that has its markers."""

import functools
import importlib.metadata
import json
import random
import re
from dataclasses import dataclass, replace

from llguidance import LLMatcher
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.engines.llama_cpp_build import fetch_source
from benchmarks.harness.files import CACHE
from tests.support.stand_in_worker import CARD
from tests.support.tokenizers import EOS, byte_level
from tokenloom.protocol.tokens import FinishReason, Sampling, TokenEvent, TokenRequest
from tokenloom_router.pipeline.answer_rules import answer_rules
from tokenloom_router.pipeline.choice import Choice
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.grammars.compiler import compile_constraint
from tokenloom_router.text.model_text import ModelText
from tokenloom_worker.grammars.vocabulary import open_vocabulary

_MARKER = re.compile(
    r"<[|｜][^<>\s']+>|<[a-z_]+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]|｜DSML｜"
)


def source_of(name):
    """A name that ends in .jinja is a file of llama.cpp's collection, which is a large download."""
    if name.endswith(".jinja"):
        return (fetch_source(CACHE) / "vendor/llama.cpp/models/templates" / name).read_text()
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@dataclass
class Answer:
    reasoning: str
    text: str
    calls: list  # of names and arguments
    ending: str
    reasoning_tokens: int = 0


class Model:
    def __init__(self, card):
        self.card, self.text = card, ModelText(card)

    @functools.cached_property
    def vocabulary(self):
        return open_vocabulary(self.card)

    def oracle(self, messages, **variables):
        """The prompt as transformers renders it."""
        arguments = {"chat_template": self.card.chat_template, **self.card.special_tokens, **variables}
        return render_jinja_template([messages], **arguments)[0][0]

    def prompt_ids(self, request):
        return self.text.encode(None, request.messages, 10**6, tools=request.tools, options=TemplateOptions.of(request))

    def prompt(self, request):
        return self.text.tokenizer.decode(self.prompt_ids(request), False)

    def tokens(self, written):
        return self.text.tokenizer.encode(written, False)

    def rules(self, request):
        return answer_rules(request, self.text, self.prompt_ids(request), Sampling(max_tokens=9999))

    def matcher(self, request):
        compiled = compile_constraint(self.rules(request).constraint)
        assert not compiled.fault, compiled.fault
        matcher = LLMatcher(self.vocabulary, compiled.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, request, written):
        """By the masks, as on a worker."""
        matcher = self.matcher(request)
        for token in self.tokens(written):
            if matcher.is_stopped() or not matcher.compute_bitmask()[token >> 3] >> (token & 7) & 1:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    def walk(self, request, seed):
        """Tokens drawn from those that the grammar allows, with a liking for those that close something."""
        matcher, draw, tokens = self.matcher(request), random.Random(seed), []
        closings = [
            self.tokens(each)
            for each in ("\n</parameter>", "</arg_value>", '<|"|>', "</｜DSML｜", '"', "'", "</think>")
        ]
        while not matcher.is_stopped():
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), matcher.get_error()
            chosen = [draw.choice([token for token in range(self.card.vocab_size) if bits >> token & 1])]
            if draw.random() < 0.3:
                chosen = draw.choice(
                    [each for each in closings if matcher.validate_tokens(each) == len(each)] or [chosen]
                )
            assert matcher.consume_tokens(chosen), matcher.get_error()
            tokens += chosen
        return tokens

    def read(self, request, tokens, size=1, ending=FinishReason.STOP):
        """As a client joins a stream whose messages have `size` tokens."""
        rules, tokens = self.rules(request), self.tokens(tokens) if isinstance(tokens, str) else tokens
        sent = TokenRequest([5], Sampling(max_tokens=9999, stop_token_ids=frozenset([EOS])), grammar="any")
        choice = Choice(0, sent, self.text.tokenizer, request.stop, rules.calls, rules.reasoning)
        answer = Answer("", "", [], "")
        for start in range(0, len(tokens), size):
            last = start + size >= len(tokens)
            choice.add(TokenEvent(0, 0, tokens[start : start + size], finish_reason=ending if last else None))
            delta = choice.take_news()
            answer.reasoning += delta.reasoning
            answer.text += delta.text
            for piece in delta.tool_calls:
                answer.calls += [[piece.name, ""]] * bool(piece.id)
                answer.calls[piece.index][1] += piece.arguments
            if delta.finish_reason:
                return replace(answer, ending=delta.finish_reason.name, reasoning_tokens=choice.reasoning_tokens)
        raise AssertionError("it did not end")


@functools.cache
def published(name, markers="special", extra=""):
    """`name` may be a template itself. Its `markers` are special tokens, added tokens or spelled out."""
    source, tokenizer = name if "{" in name else source_of(name), byte_level()
    found = sorted(set(_MARKER.findall(source + extra))) if markers != "spelled" else []
    (tokenizer.add_special_tokens if markers == "special" else tokenizer.add_tokens)(found)
    return Model(
        replace(CARD, tokenizer=tokenizer.to_str(), chat_template=source, vocab_size=tokenizer.get_vocab_size())
    )


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
