"""The ways in which models mark their reasoning, and whether a prompt leaves it open."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.markers import Marker, find_markers

# In Harmony an answer is a series of messages: START, a role, CHANNEL, its name, MESSAGE, the body, END.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


class Phase(enum.Enum):
    BEFORE = enum.auto()  # the model may yet begin to reason
    INSIDE = enum.auto()
    AFTER = enum.auto()


@dataclass(frozen=True)
class ReasoningForm:
    opening: str
    closing: str
    markers: Sequence[Marker] = ()

    @property
    def is_harmony(self) -> bool:
        return self.opening == HARMONY.opening

    def on(self, tokenizer: Tokenizer) -> "ReasoningForm":
        return replace(self, markers=find_markers((self.opening, self.closing, CONSTRAIN * self.is_harmony), tokenizer))

    def phase_after(self, prompt_end: str) -> Phase:
        """A template may open the reasoning for the model, or close it so that there is none."""
        text = prompt_end.rstrip()
        if text.endswith(self.opening):
            return Phase.INSIDE
        return Phase.AFTER if text.endswith(self.closing) and not self.is_harmony else Phase.BEFORE


HARMONY = ReasoningForm(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant")
FORMS = (
    HARMONY,
    ReasoningForm("<|channel>thought", "<channel|>"),
    ReasoningForm("[THINK]", "[/THINK]"),
    ReasoningForm("<seed:think>", "</seed:think>"),
    ReasoningForm("<think>", "</think>"),
)


@dataclass(frozen=True)
class ReasoningRules:
    """For one request."""

    form: ReasoningForm
    phase: Phase  # at the end of its prompt
    budget: int | None = None  # tokens between the opening and the closing
