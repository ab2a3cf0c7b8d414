"""Which tokens give a prompt its structure, and where a text spells them."""

import itertools
import os.path
import re
from collections.abc import Collection, Iterable

from tokenloom.protocol.text_rules import AddedToken
from tokenloom_router.text.tokenizers.tokenizer import Piece, Tokenizer

_BARS = "|\N{FULLWIDTH VERTICAL LINE}"
_BARRED = re.compile(f"<[{_BARS}].+>|<.+[{_BARS}]>")  # as in <|im_start|>, which is no ordinary text
_BRACKETED = re.compile(r"<[^\s<>]{1,64}>|\[[^\s\[\]]{1,64}\]")
_LETTER, _PUNCTUATION = re.compile(r"[^\W\d_]"), re.compile(r"[^\w\s▁]")
_OF_AN_ANSWER = re.compile(
    r"(?!.*(result|response|output)).*"
    r"(think|thought|reason|answer|(tool|function).?(call|sep)|python_tag|arg_(key|value)|\b(code|invoke|parameter)\b)",
    re.IGNORECASE,
)


class ControlTokens:
    """The special tokens, and the markers that a tokenizer has without that flag.

    Added words, runs of white space and HTML tags that no template writes are ordinary vocabulary.
    """

    def __init__(
        self, tokenizer: Tokenizer, written: str, used: Iterable[int], extra: Iterable[AddedToken] = ()
    ) -> None:
        """`written` has all that the template or format writes, and `used` the ids that have a role, such as EOS."""
        added = {token.id: token for token in tokenizer.added}
        bracketed = {token for text in set(_BRACKETED.findall(written)) for token in tokenizer.encode(text, False)}
        tokens = {
            token.id: token
            for token in added.values()
            if token.special or _BARRED.fullmatch(token.text) or (_is_marker(token.text) and token.text in written)
        }
        for token in {*used, *bracketed}:  # a marker may also be a plain entry of the vocabulary
            name = tokenizer.token_name(token)
            if _BRACKETED.fullmatch(name.lstrip("▁")) and _is_marker(name) and not name.startswith("<0x"):  # a byte
                tokens[token] = added.get(token) or AddedToken(id=token, text=name, special=False)
        self._by_text = {token.text: token for token in (*extra, *tokens.values())}
        self._spellings = re.compile(f"({_any_of(self._by_text)})")
        self.ids = {token.id for token in self._by_text.values()}
        self.encode = tokenizer.reserving(self._by_text.values())
        # What a model writes inside its answer, and a client sends back in the history.
        self.of_an_answer = {text for text in self._by_text if _OF_AN_ANSWER.match(text)}

    def split(self, text: str, flag: str = "") -> list[Piece]:
        """Texts and tokens in turn. A character that `flag` follows is no part of a token; the flags are removed."""
        pieces: list[Piece] = []
        previous, start = "", 0
        for match in self._spellings.finditer(text):
            token = self._by_text[match[0]]
            in_place = not token.only_after or (previous, start) == (token.only_after, match.start())
            if in_place and not (flag and text.startswith(flag, match.end())):
                pieces += [text[start : match.start()], token]
                previous, start = token.text, match.end()
        pieces.append(text[start:])
        return [piece.replace(flag, "") if flag and isinstance(piece, str) else piece for piece in pieces]


def _is_marker(text: str) -> bool:
    return bool(_LETTER.search(text) and _PUNCTUATION.search(text))


def _any_of(texts: Collection[str]) -> str:
    """A pattern for the longest of them. It branches as they do, so that thousands cost no more than a few."""
    branches = []
    for _, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071 (these are no paths)
        rest = [text.removeprefix(shared) for text in alike]
        branches.append(re.escape(shared) + (f"(?:{_any_of(rest)})" if len(rest) > 1 else ""))
    return "|".join(branches + [""] * ("" in texts)) or "(?!)"
