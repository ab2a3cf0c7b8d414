"""Encodes a prompt with a gap in it, for a model that fills in the middle."""

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.text_rules import Infilling
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

_LEAD = "☺"  # joins with nothing, so it takes the space that SentencePiece puts before a text


def encode_infilling(tokenizer: Tokenizer, rules: Infilling, prompt: str, add_special_tokens: bool) -> list[int]:
    if (count := prompt.count(rules.marker)) > 1:
        raise InvalidArgumentError(f"prompt has {rules.marker} {count} times; the model fills one gap", param="prompt")

    def as_is(text: str) -> list[int]:
        return tokenizer.encode(_LEAD + text, False)[len(tokenizer.encode(_LEAD, False)) :]

    before, _, after = prompt.partition(rules.marker)
    opening = rules.opening if add_special_tokens else ()
    return [*opening, rules.prefix, *as_is(before and " " + before), rules.suffix, *as_is(after), rules.middle]
