"""Takes up an answer that another router began, from the tokens that its client has.

A choice's text, reasoning and calls follow from its tokens alone. So reading those again leaves every parser where
the other router's was, holding back just what that one had not sent.
"""

import hashlib
from array import array
from collections.abc import Sequence

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import ChoiceDelta, Request, Resume
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.pipeline.choice import Choice


def answer_fingerprint(model: ServedModel, prompt: Sequence[int]) -> str:
    """The model's, and a digest of the adapter's version and the prompt. A template may write the date into that."""
    digest = hashlib.blake2b(array("i", prompt), digest_size=8)
    digest.update(model.adapter.digest.encode() if model.adapter else b"")
    return f"{model.card.fingerprint}/{digest.hexdigest()}"


def model_fingerprint(resume: Resume) -> str:
    return resume.fingerprint.rpartition("/")[0]


def check_resume(request: Request) -> None:
    """All that can be checked without knowing the model."""
    if not (resume := request.resume):
        return
    if not model_fingerprint(resume):
        raise InvalidArgumentError(
            f"resume.fingerprint is {quote(resume.fingerprint)}; it must be that of the stream's first message",
            param="resume.fingerprint",
        )
    if request.seed is None:
        raise InvalidArgumentError("resume needs the seed of the stream's first message", param="seed")
    indices = [choice.index for choice in resume.choices[: request.n + 1]]
    if len(set(indices)) < len(indices) or not set(indices) <= set(range(request.n)):
        raise InvalidArgumentError(
            f"resume.choices may have each index from 0 to {request.n - 1} once", param="resume.choices"
        )
    if sum(choice.finish_reason is not None for choice in resume.choices) == request.n:
        raise InvalidArgumentError("resume.choices have all ended, so nothing is left", param="resume.choices")


def replay(resume: Resume, model: ServedModel, request: TokenRequest, choices: Sequence[Choice]) -> list[ChoiceDelta]:
    """Brings new `choices` up to date, and returns what the client already has. It may block."""
    if resume.fingerprint != answer_fingerprint(model, request.prompt):
        raise InvalidArgumentError(
            "resume.fingerprint is of another prompt, or of another version of the adapter", param="resume.fingerprint"
        )
    for place, given in enumerate(resume.choices):
        field, choice, tokens = f"resume.choices[{place}].token_ids", choices[given.index], given.token_ids
        ending = FinishReason.STOP if given.finish_reason is FinishReason.TOOL_CALLS else given.finish_reason
        if len(tokens) > (most := request.sampling.max_tokens - (ending is None)):
            raise InvalidArgumentError(f"{field} has {len(tokens)} tokens; at most {most} fit", param=field)
        if not all(0 <= token < model.card.vocab_size for token in tokens):
            raise InvalidArgumentError(f"{field} must be from 0 to {model.card.vocab_size - 1}", param=field)
        choice.add(TokenEvent(0, given.index, list(tokens), finish_reason=ending))
        if choice.finish_reason and not ending:
            raise InvalidArgumentError(f"{field} ends the choice, and its finish_reason is not set", param=field)
    return [choice.take_news() for choice in choices]
