"""Turns a call's arguments into its protobuf request."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenloom.client.options import GenerateOptions, Message, PromptOptions
from tokenloom.v1 import inference_pb2 as pb


def generate_request(prompt: str | None, options: GenerateOptions) -> pb.GenerateRequest:
    fields: dict[str, Any] = {"prompt": prompt, **options}
    for name in ("stop", "bad_words"):
        if isinstance(fields.get(name), str):  # protobuf would take each of its characters as an entry
            fields[name] = [fields[name]]
    fields["json_schema"] = _json(fields.get("json_schema"))
    return pb.GenerateRequest(**_with_chat_encoded(fields))


def with_texts(field: str, texts: str | Iterable[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Protobuf would take each character of a lone text as an entry."""
    return {field: [texts] if isinstance(texts, str) else list(texts), **options}


def _with_chat_encoded(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {
        "messages": [*map(_message, fields.get("messages") or ())],
        "tools": _tools(fields.get("tools") or ()),
        "chat_template_kwargs": _json(fields.get("chat_template_kwargs")),
        "documents": [*map(_json, fields.get("documents") or ())],
    }


def _message(message: Message | pb.Message) -> pb.Message:
    if isinstance(message, pb.Message):
        return message
    fields: dict[str, Any] = {**message}
    if isinstance(fields.get("content"), list | tuple):
        parts = (*(fields.pop("images", None) or ()), *fields.pop("content"))
        fields["parts"] = [{"text" if isinstance(part, str) else "image": part} for part in parts]
    return pb.Message(**fields)


def _json(schema: Mapping[str, Any] | str | None) -> str | None:
    return json.dumps(dict(schema), ensure_ascii=False) if isinstance(schema, Mapping) else schema


def _tools(tools: Sequence[Any]) -> list[pb.Tool]:
    return [
        tool if isinstance(tool, pb.Tool) else pb.Tool(**{**tool, "parameters": _json(tool.get("parameters"))})
        for tool in tools
    ]


def tokenize_request(
    prompt: str | Sequence[Message], model: str, adapter: str, options: PromptOptions
) -> pb.TokenizeRequest:
    fields: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "messages": prompt, **options}
    return pb.TokenizeRequest(model=model, adapter=adapter, **_with_chat_encoded(fields))
