"""Finds out how a template switches reasoning on and off, and which levels of effort it knows."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenloom_router.text.chat.options import EFFORTS

_SWITCHES = ("enable_thinking", "thinking")
_LEVELS = ("reasoning_effort", "reasoning_strength")
_USUAL_EFFORTS = ("low", "medium", "high")
_NONSENSE = "probe_effort"


class ThinkingControls:
    def __init__(self, source: str, rendered: Callable[[Mapping[str, Any]], str]) -> None:
        """`rendered` gives a short prompt with these variables, or nothing if the template refuses them."""
        self._switch = next((name for name in _SWITCHES if rendered({name: True}) != rendered({name: False})), None)
        self._level = next((name for name in _LEVELS if name in source), "")
        self._efforts: list[str] = []
        if not self._level:
            return
        on = {self._switch: True} if self._switch else {}
        self._efforts = [effort for effort in EFFORTS if rendered({**on, self._level: effort})]
        if unchecked := rendered({**on, self._level: _NONSENSE}):
            # It prints any word, or takes one that it does not know for its default.
            named = [effort for effort in EFFORTS if f'"{effort}"' in source or f"'{effort}'" in source]
            self._efforts = sorted({*named, *(_USUAL_EFFORTS if _NONSENSE in unchecked else ())}, key=EFFORTS.index)

    def variables(self, given: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
        """The request's own, under the names and with the levels that this template knows."""
        variables = dict(given)
        if given.get("reasoning_effort") in EFFORTS:
            effort = variables.pop("reasoning_effort")
        is_on = wants_reasoning(given, effort)
        if is_on is None:
            return variables
        if self._switch:
            variables.setdefault(self._switch, is_on)
        levels = [each for each in self._efforts if each != "none" or not is_on]
        if not is_on:
            effort = "none" if "none" in levels or not self._switch else None
        elif effort in (None, "none"):
            effort = "medium" if "none" in self._efforts and not self._switch else None
        if effort and levels:
            wanted = EFFORTS.index(effort)
            variables.setdefault(self._level, min(reversed(levels), key=lambda each: abs(EFFORTS.index(each) - wanted)))
        return variables


def wants_reasoning(variables: Mapping[str, Any], effort: str | None) -> bool | None:
    """None if the request leaves that to the template. A switch among its variables outweighs the effort."""
    for name in _SWITCHES:
        if isinstance(switch := variables.get(name), bool):
            return switch
    level = variables.get("reasoning_effort", effort)
    return None if level is None else level != "none"
