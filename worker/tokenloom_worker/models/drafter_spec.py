"""What a drafter has beside its layers. A drafter is a small model that reads the served model's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DrafterSpec:
    """From the hidden state at one token and the embedding of the next, it predicts the token after that.

    The strings are its checkpoint's modules. Those down to `merge` make the hidden state, in the served model's step.
    """

    taps: Sequence[int]  # the served model's layers whose inputs it reads; their count stands for the last one's result
    tap_width: int
    tap_norms: Sequence[str]  # none, or one for each
    joined_norm: str | None  # of all the taps, side by side
    merge: str | None  # takes those to one hidden state; without it, the served model's final norm does
    embedding_norm: str
    hidden_norm: str
    entry: str | None  # takes the results of those two, side by side, to the first layer's input
    normed_residual: bool  # without an `entry`, whether the first layer's residual is the hidden state after its norm
    chains_normed: bool  # whether its own state is taken after its final norm, when it drafts a further token
    draft_vocab_size: int  # its head may know fewer tokens than its embedding
    borrowed: Sequence[str]  # "embedding" and "head", if it uses the served model's loaded ones
