"""Turns the tools of a body into a flat list. The model sees a tool of a namespace as `namespace__name`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import Tool
from tokenloom_router.frontends.http.json_body import Json, json_text
from tokenloom_router.frontends.responses import bodies
from tokenloom_router.pipeline.validate import MAX_PARTS
from tokenloom_router.text.tools.checks import MODES

# OpenAI's own servers run these. Codex offers them unasked, and works without them.
HOSTED = ("web_search", "image_generation", "tool_search")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, offers: Sequence[bodies.Offer]) -> None:
        if (count := len(offers) + sum(len(offer.tools or ()) for offer in offers)) > MAX_PARTS:
            raise InvalidArgumentError(f"tools has {count} entries, which is far too many", param="tools")
        self.offers = [offer for offer in offers if not offer.type.startswith(HOSTED)]
        self._names: dict[str, Json] = {}
        self.tools = [tool for index, offer in enumerate(offers) for tool in self._flatten(offer, f"tools[{index}]")]
        for offer in self.offers:
            if offer.type == "namespace":
                offer.description = offer.description or ""  # a response must have one

    def names_of(self, flat: str) -> Json:
        """The `name` of a call, and its `namespace` if it has one."""
        return self._names.get(flat, {"name": flat})

    def _flatten(self, offer: bodies.Offer, field: str) -> Iterator[Tool]:
        if offer.type == "namespace":
            if not (offer.name and offer.tools is not None):
                raise InvalidArgumentError(f"{field} is a namespace, which needs a name and tools", param=field)
            for index, member in enumerate(offer.tools):
                tool = _tool(member, f"{field}.tools[{index}]")
                name = flat_name(offer.name, tool.name)
                self._names[name] = {"name": tool.name, "namespace": offer.name}
                introduction = f"{offer.description}\n\n" if offer.description and index == 0 else ""
                yield replace(tool, name=name, description=introduction + tool.description)
        elif not offer.type.startswith(HOSTED):
            yield _tool(offer, field)


def choice_fields(choice: str | bodies.ToolChoice) -> Json:
    """The request's `tool_choice` and `allowed_tools`."""
    if isinstance(choice, str):
        return {"tool_choice": choice}
    if choice.type == "allowed_tools":
        if not (choice.mode and choice.tools):
            raise InvalidArgumentError("tool_choice needs a mode and at least one tool", param="tool_choice")
        allowed = [flat_name(tool.namespace, tool.name) for tool in choice.tools]
        return {"tool_choice": choice.mode, "allowed_tools": allowed}
    if not choice.name or (name := flat_name(choice.namespace, choice.name)) in MODES:
        raise InvalidArgumentError(
            f"tool_choice.name is {choice.name!r}, and no tool of that name can be chosen", param="tool_choice"
        )
    return {"tool_choice": name}


def _tool(offer: bodies.Member, field: str) -> Tool:
    name, description, form = offer.name or "", offer.description or "", offer.format
    if offer.type == "function":
        return Tool(name, description, json_text(offer.parameters), bool(offer.strict))
    if offer.type != "custom":
        raise InvalidArgumentError(
            f"{field}.type is {quote(offer.type)}; this server runs no tools, "
            "so it must be function, custom or namespace",
            param=f"{field}.type",
        )
    tool = Tool(name, description, "", raw=True)
    if not form or form.type == "text":
        return tool
    if not (form.syntax and form.definition):
        raise InvalidArgumentError(f"{field}.format needs a syntax and a definition", param=f"{field}.format")
    return replace(tool, regex=form.definition) if form.syntax == "regex" else replace(tool, grammar=form.definition)
