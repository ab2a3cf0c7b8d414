"""A typed client for a router, in a blocking and an asyncio form.

Results are the protobuf messages of `tokenloom.v1`. Failures are the errors of `tokenloom.errors`.
"""

from tokenloom.client.aio import AsyncClient
from tokenloom.client.blocking import Client
from tokenloom.client.channel import DEFAULT_ADDRESS
from tokenloom.client.options import EmbedOptions, GenerateOptions, Message, PromptOptions, RerankOptions, Tool
from tokenloom.client.tool_calls import join_tool_calls

__all__ = [
    "DEFAULT_ADDRESS",
    "AsyncClient",
    "Client",
    "EmbedOptions",
    "GenerateOptions",
    "Message",
    "PromptOptions",
    "RerankOptions",
    "Tool",
    "join_tool_calls",
]
