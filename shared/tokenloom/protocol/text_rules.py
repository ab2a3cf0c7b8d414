"""How a model's text becomes token ids, as the data that a worker gives a router. No family is named here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenloom.identity import spelled


@spelled(
    "AddedToken(id={id}, text={text}, special={special}, matched={matched}, only_after={only_after}, "
    "single_word={single_word}, lstrip={lstrip}, rstrip={rstrip})"
)
@dataclass(frozen=True, slots=True, kw_only=True)
class AddedToken:
    """A token that is cut out of a text before the rest is encoded. It may rename an id of the vocabulary."""

    id: int
    text: str
    special: bool = True  # adds nothing to an answer's text
    matched: bool = True  # whether `text` in a prompt becomes this token
    only_after: str = ""  # and if so, what must come right before it
    single_word: bool = False
    lstrip: bool = False  # takes the white space before it along
    rstrip: bool = False


@spelled(
    "SentencePieceRules(model={model}, added={added}, before={before}, after={after}, id_offset={id_offset}, "
    "stand_ins={stand_ins}, space_at_start={space_at_start}, space_after_added={space_after_added})"
)
@dataclass(frozen=True, slots=True, kw_only=True)
class SentencePieceRules:
    """A SentencePiece model, and what a checkpoint's tokenizer does around it."""

    model: bytes
    added: Sequence[AddedToken] = ()
    before: Sequence[int] = ()  # the markers around a prompt
    after: Sequence[int] = ()
    id_offset: int = 0  # the id of the first piece
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # text, and the piece that it is replaced with
    space_at_start: bool = True  # whether a model that puts a space before a text does so
    space_after_added: bool = True  # and whether it does so again after each added token


@spelled(
    "ChatFormat(name={name}, opening={opening}, system={system}, default_system={default_system}, user={user}, "
    "lone_user={lone_user}, tool={tool}, assistant={assistant}, closing={closing}, first_round={first_round}, "
    "stops={stops})",
    omitted=["tool_list", "before_call"],
)
@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    """A prompt is the opening, a part for each message, and the closing. An empty part is a role that it lacks.

    In a part, `{text}` is the message, `{stripped}` the same without white space around it, `{round}` the number of
    the exchange, and `{123}` a token id. The text between two ids is encoded as one; `{|}` divides it too.
    """

    name: str
    opening: str = ""
    system: str = ""
    default_system: str | None = None  # None: the system part is left out unless there is a system text
    user: str
    lone_user: str = ""  # in place of `user`, for a question with no history
    tool: str = ""
    assistant: str = ""
    closing: str = ""
    first_round: int = 0
    stops: Sequence[str] = ()  # strings that end an answer
    # For a model that writes its tool calls in Python. They change no other prompt, so they stay out of fingerprints.
    tool_list: str = field(default="", repr=False)  # the system text before the JSON of the tools
    before_call: str = field(default="", repr=False)  # the one token between an answer's text and its call


@spelled("Infilling(marker={marker}, opening={opening}, prefix={prefix}, suffix={suffix}, middle={middle})")
@dataclass(frozen=True, slots=True, kw_only=True)
class Infilling:
    """A prompt that holds `marker` becomes: opening, prefix, the text before it, suffix, the rest, middle."""

    marker: str
    opening: Sequence[int]  # BOS
    prefix: int
    suffix: int
    middle: int
