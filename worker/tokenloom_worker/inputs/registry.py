"""Which inputs each family takes, by the `model_type` in config.json and by modality."""

from collections.abc import Callable
from importlib import metadata
from typing import TypeVar

from tokenloom.errors import StartupError
from tokenloom.imports import installed_entry_points
from tokenloom_worker.inputs.contracts import ImageInput, TextInput
from tokenloom_worker.inputs.families import BUILT_IN

ENTRY_POINTS = "tokenloom.inputs"
_OURS = "tokenloom"

Input = TypeVar("Input", TextInput, ImageInput)


class InputRegistry:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[object, str]] = {}  # each with who registered it
        self._registrant = _OURS

    def register(self, family: str, entry: TextInput | ImageInput, *, replace: bool = False) -> None:
        """`replace` takes the place of a built-in entry, but never of another plug-in's."""
        if not isinstance(entry, TextInput | ImageInput):
            raise TypeError(f"an input is a TextInput or an ImageInput, not {type(entry).__name__}")
        _, earlier = self._entries.get((family, entry.modality), (None, None))
        if earlier and not (replace and earlier == _OURS):
            advice = "pass replace=True if that is meant" if earlier == _OURS else "remove one of them"
            raise StartupError(
                f"the {entry.modality} input of {family} is registered twice, "
                f"by {earlier} and by {self._registrant}; {advice}"
            )
        self._entries[family, entry.modality] = entry, self._registrant

    def find(self, family: str, kind: type[Input]) -> Input | None:
        entry, _ = self._entries.get((family, kind.modality), (None, None))
        return entry if isinstance(entry, kind) else None

    def add_plug_in(self, point: metadata.EntryPoint) -> None:
        self._registrant = point.value
        try:
            register: Callable[[InputRegistry], None] = point.load()
            register(self)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"the installed inputs of {point.name} ({point.value}) failed: {error!r}") from None


def registry_for(family: str) -> InputRegistry:
    """Only this family's plug-ins are imported, so that a broken one stops no other model."""
    registry = InputRegistry()
    for name, entry in BUILT_IN:
        registry.register(name, entry)
    for point in installed_entry_points(ENTRY_POINTS, family):
        registry.add_plug_in(point)
    return registry
