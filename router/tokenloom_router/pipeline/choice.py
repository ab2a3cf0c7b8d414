"""One choice of an answer, as its tokens arrive: their reasoning, text and tool calls, and what is unsent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tokenloom.protocol.request import ChoiceDelta, Request
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom_router.text.parsers.reasoning import ReasoningParser
from tokenloom_router.text.parsers.stop_strings import StopScanner
from tokenloom_router.text.parsers.tool_calls import CallParser, CallRules
from tokenloom_router.text.tokenizers.detokenizer import Detokenizer
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.markers import Marker
from tokenloom_router.text.tools.reasoning import ReasoningRules


@dataclass(frozen=True, slots=True)
class TextOptions:
    """What the text shows that it would leave out by default."""

    special_tokens: bool = False
    stop_token: bool = False
    stop_strings: Sequence[str] = ()

    @classmethod
    def of(cls, request: Request) -> Self:
        with_stop = request.include_stop_str_in_output
        return cls(not request.skip_special_tokens, with_stop, request.stop if with_stop else ())


_DEFAULT_OPTIONS = TextOptions()


class Choice:
    """Text passes the detokenizer, the reasoning's parser, the stop strings and the calls' parser, in that order."""

    def __init__(
        self,
        index: int,
        request: TokenRequest,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        calls: CallRules | None = None,
        reasoning: ReasoningRules | None = None,
        options: TextOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.last_token_time: float | None = None
        self._sampling = request.sampling
        self._constrained = bool(request.grammar)
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.prompt, options.special_tokens)
        # A stop token's text would break what a grammar promises.
        self._unshown = frozenset() if options.stop_token and not request.grammar else request.sampling.stop_token_ids
        self._reasoning = reasoning and ReasoningParser(reasoning, has_tools=calls is not None)
        self._scanner = StopScanner(stops, options.stop_strings)
        self._calls = calls and CallParser(calls, index)
        self._call_markers = calls.form.markers if calls else ()
        self._markers = {
            each.token: each for each in (*self._call_markers, *(reasoning.form.markers if reasoning else ()))
        }
        self._parsed = bool(stops or calls or reasoning)  # or else the detokenizer's text is the answer
        self._sent = 0
        self._text = ""
        self._logprobs: list[TokenScore] = []

    @property
    def has_news(self) -> bool:
        return len(self.token_ids) > self._sent

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._reasoning else 0

    def add(self, event: TokenEvent) -> None:
        """Tokens after a stop string are dropped, so the answer is the same however far the worker got."""
        before = len(self.token_ids)
        for token in event.token_ids:
            self.token_ids.append(token)
            if self._detokenizer and token not in self._unshown:
                if self._parsed:
                    self._parse(token, self._detokenizer.push(token))
                else:
                    self._text += self._detokenizer.push(token)
            if self.finish_reason:
                break
        if event.logprobs:
            self._logprobs += event.logprobs[: len(self.token_ids) - before]
        if event.finish_reason and not self.finish_reason:
            if self._detokenizer:
                rest = self._detokenizer.finish()
                self._answer(self._reasoning.finish(rest) if self._reasoning else [rest])
                self._give(self._scanner.release())
            self.finish_reason = self.finish_reason or event.finish_reason
        if self._calls and self.finish_reason:
            self._calls.finish(cut=self.finish_reason is FinishReason.LENGTH)
            if self._calls.called and self.finish_reason is FinishReason.STOP:
                self.finish_reason = FinishReason.TOOL_CALLS

    def take_news(self) -> ChoiceDelta:
        text, calls = self._calls.take_news() if self._calls else (self._text, ())
        reasoning, tokens = self._reasoning.take() if self._reasoning else "", self.token_ids[self._sent :]
        scores, reason = self._logprobs, self.finish_reason
        self._sent, self._text, self._logprobs = len(self.token_ids), "", []
        return ChoiceDelta(
            self.index, text, tokens, scores, reason, calls, reasoning, self._scanner.stop if reason else ""
        )

    def _parse(self, token: int, text: str) -> None:
        marker = self._markers.get(token)
        pieces: list[str | Marker] = [text.removesuffix(marker.text), marker] if marker else [text]
        self._answer(self._reasoning.push(pieces) if self._reasoning else pieces)

    def _answer(self, pieces: Sequence[str | Marker]) -> None:
        for piece in pieces:
            if self.finish_reason:
                return
            text = self._scan(piece if isinstance(piece, str) else "" if piece.hidden else piece.text)
            if self._calls and isinstance(piece, Marker) and piece in self._call_markers and not self.finish_reason:
                self._give((text + self._scanner.release()).removesuffix("" if piece.hidden else piece.text))
                self._calls.push(piece)
            else:
                self._give(text)
            if self._calls and self._calls.satisfied:
                self.finish_reason = FinishReason.STOP

    def _scan(self, piece: str) -> str:
        protected = self._constrained and self._calls and self._calls.is_inside_call  # a cut would break its schema
        text = self._scanner.push(piece, armed=len(self.token_ids) > self._sampling.min_tokens and not protected)
        if self._scanner.matched:
            self.finish_reason = FinishReason.STOP
        return text

    def _give(self, text: str) -> None:
        if self._calls:
            self._calls.push(text)
        else:
            self._text += text
