"""`tokenloom chat`: a conversation in a terminal, or a turn for each line of a pipe."""

from __future__ import annotations

import contextlib
import re
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from tokenloom.cli.asking import Opening, Reply, Settings, note, typed, with_images
from tokenloom.cli.target import Target, connect, generates
from tokenloom.config.flags import Command
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.client import Client, Message
    from tokenloom.v1.inference_pb2 import Model

    _Turn = tuple[Message, Reply]

_FENCE = '"""'
_ROOM = 512  # tokens kept free for a reply whose length is not given
_HELP = f"""\
/retry   answer the last message again
/undo    forget the last message and its reply
/clear   forget the conversation
/exit    leave, as Ctrl-D does
{_FENCE}      begins and ends a message of several lines
Ctrl-C stops a reply. The up arrow and Ctrl-R find earlier messages."""


class _Conversation:
    def __init__(self, client: Client, opening: Opening, settings: Settings) -> None:
        self.turns: list[_Turn] = []
        self._client = client
        self._system, self._images = opening.messages(), opening.images()
        self._settings = settings

    def model(self) -> Model | None:
        name, models = self._settings.model, self._client.list_models()
        if not name:
            return next(filter(generates, models), None)
        return next((each for each in models if name == each.name or name in each.adapters), None)

    def say(self, text: str) -> Reply:
        return self.ask({"role": "user", "content": with_images(text, () if self.turns else self._images)}, self.turns)

    def ask(self, message: Message, earlier: list[_Turn]) -> Reply:
        """A reply that is stopped stays as far as it was shown. A message with no reply at all changes nothing."""
        reply, kept = Reply(), self._fitting(earlier, message)
        try:
            reply.show(self._client.stream(messages=self._messages(kept, message), **asdict(self._settings)))
        finally:
            if reply.tokens:
                self.turns = [*kept, (message, reply)]
                if dropped := len(earlier) - len(kept):
                    note(f"[the context was full, so the oldest {dropped} of {len(earlier)} turns are forgotten]")
        return reply

    def _messages(self, turns: list[_Turn], last: Message) -> list[Message]:
        messages = self._system.copy()
        for asked, reply in turns:
            messages += (asked, {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning})
        return [*messages, last]

    def _fitting(self, turns: list[_Turn], message: Message) -> list[_Turn]:
        """The latest turns that leave room for a reply."""
        if not turns or not (model := self.model()):
            return turns
        most = model.max_model_len - (self._settings.max_tokens or min(_ROOM, model.max_model_len // 4))
        tokenize = partial(
            self._client.tokenize, model=self._settings.model or "", adapter=self._settings.adapter or ""
        )
        while turns and len(tokenize(self._messages(turns, message))) > most:
            turns = turns[1:]
        return turns


def _chat(opening: Opening, settings: Settings, target: Target) -> None:
    with connect(target) as client:
        conversation = _Conversation(client, opening, settings)
        if sys.stdin.isatty():
            _converse(conversation, settings.adapter or settings.model)
            return
        while line := typed(sys.stdin.readline):
            if line.strip():
                conversation.say(line.strip())


def _converse(conversation: _Conversation, name: str | None) -> None:
    with contextlib.suppress(ImportError):
        import readline  # gives `input` line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    name = name or (model.name if (model := conversation.model()) else "the model")
    note(f"Talking to {name}.\nCtrl-C stops a reply, Ctrl-D leaves, /help lists commands.")
    while True:
        text = ""
        try:
            if (text := _read_message()) in ("/exit", "/quit", "/bye"):
                return
            if reply := _act(conversation, text):
                speed = f", {reply.tokens_per_second:.0f} a second" if reply.tokens_per_second else ""
                note(f"[{reply.tokens} tokens{speed}{', cut at the limit' if reply.cut else ''}]\n")
        except EOFError:
            print()  # Ctrl-D leaves the cursor after the prompt
            return
        except KeyboardInterrupt:
            note("[stopped]\n" if text else "\n[Ctrl-D or /exit leaves]")
        except TokenloomError as error:
            note(f"[{error}]\n")


def _read_message() -> str:
    text = typed(lambda: input("> ")).strip()
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.rstrip().endswith(_FENCE):
        text += "\n" + typed(lambda: input(". "))
    return text.rstrip().removesuffix(_FENCE).strip("\n")


def _act(conversation: _Conversation, text: str) -> Reply | None:
    turns = conversation.turns
    if not re.fullmatch(r"/[a-z?]*", text):  # a path, or a sentence that starts with one, is a message
        return conversation.say(text) if text else None
    if text == "/retry" and turns:
        return conversation.ask(turns[-1][0], turns[:-1])
    if text in ("/retry", "/undo", "/clear"):
        conversation.turns = turns[:-1] if text == "/undo" else []
        note("[forgotten]" if turns else "[there is no message yet]")
    else:
        note(_HELP)
    return None


COMMAND = Command(
    "Talk to a running server's model. Ctrl-C stops a reply, Ctrl-D leaves.",
    (Opening, Settings, Target),
    _chat,
    examples=("", "--system 'Answer briefly.' --address llm.internal:50051"),
)
