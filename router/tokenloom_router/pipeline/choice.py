"""One choice of an answer, as its tokens arrive: their text, its stop strings and tool calls, and what is unsent."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.protocol.request import ChoiceDelta
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom_router.text.parsers.stop_strings import StopScanner
from tokenloom_router.text.parsers.tool_calls import CallParser, CallRules
from tokenloom_router.text.tokenizers.detokenizer import Detokenizer
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        index: int,
        request: TokenRequest,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        calls: CallRules | None = None,
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.last_token_time: float | None = None
        self._sampling = request.sampling
        self._constrained = bool(request.grammar)
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.prompt)
        self._scanner = StopScanner(stops)
        self._calls = calls and CallParser(calls, index)
        self._sent = 0
        self._text: list[str] = []
        self._logprobs: list[TokenScore] = []

    @property
    def has_news(self) -> bool:
        return len(self.token_ids) > self._sent

    def add(self, event: TokenEvent) -> None:
        """Tokens after a stop string are dropped, so the answer is the same however far the worker got."""
        for position, token in enumerate(event.token_ids):
            self.token_ids.append(token)
            self._logprobs += event.logprobs[position : position + 1]
            if self._detokenizer and token not in self._sampling.stop_token_ids:
                self._scan(self._detokenizer.push(token))
                if self._calls:
                    self._read_calls(self._calls, token)
            if self.finish_reason:
                break
        if event.finish_reason and not self.finish_reason:
            self.finish_reason = event.finish_reason
            if self._detokenizer:
                self._scan(self._detokenizer.finish())
                self._text.append(self._scanner.release())
        if self._calls and self.finish_reason:
            self._read_calls(self._calls)
            self._calls.finish(cut=self.finish_reason is FinishReason.LENGTH)
            if self._calls.called and self.finish_reason is FinishReason.STOP:
                self.finish_reason = FinishReason.TOOL_CALLS

    def take_news(self) -> ChoiceDelta:
        text, calls = self._calls.take() if self._calls else ("".join(self._text), ())
        delta = ChoiceDelta(self.index, text, self.token_ids[self._sent :], self._logprobs, self.finish_reason, calls)
        self._sent, self._text, self._logprobs = len(self.token_ids), [], []
        return replace(delta, stop_string=self._scanner.stop) if self._scanner.matched else delta

    def _read_calls(self, parser: CallParser, token: int | None = None) -> None:
        """Hands the text on, and then `token` if that is a marker which adds none."""
        parser.push("".join(self._text))
        self._text.clear()
        if token is not None and token in parser.markers:
            parser.push(self._scanner.release())
            parser.push_marker(token)
        if parser.satisfied:
            self.finish_reason = FinishReason.STOP

    def _scan(self, piece: str) -> None:
        protected = self._constrained and self._calls and self._calls.in_arguments  # a cut would break their schema
        armed = len(self.token_ids) > self._sampling.min_tokens and not protected
        self._text.append(self._scanner.push(piece, armed))
        if self._scanner.matched:
            self.finish_reason = FinishReason.STOP
