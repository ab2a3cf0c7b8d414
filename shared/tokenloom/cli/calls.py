"""`tokenloom generate`, `chat` and `status`: a terminal's calls to a running router."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.errors import InvalidArgumentError, StartupError, UnauthenticatedError, UnavailableError, some_of
from tokenloom.flags import Command, integer, number, option
from tokenloom.options import address

if TYPE_CHECKING:
    from tokenloom.client import Client, Message
    from tokenloom.tls import ClientTls
    from tokenloom.v1.inference_pb2 import GenerateResponse

_count = integer(0, 2**31 - 1)
_SHOWN_ADAPTERS = 20


@dataclass(frozen=True)
class Target:
    address: str = option("localhost:50051", "The router.", address, "ADDR")
    api_key: str | None = option(None, "For a router that asks for one.", metavar="KEY", secret=True)
    tls: bool = option(False, "Connect over TLS. Each of the next four implies it.")
    ca_cert: str | None = option(None, "The authorities to trust. Unset: the public ones.", metavar="FILE")
    client_cert: str | None = option(None, "A certificate chain to show to the router.", metavar="FILE")
    client_key: str | None = option(None, "Its private key.", metavar="FILE")
    tls_name: str | None = option(None, "The name in the router's certificate. Unset: its host.", metavar="NAME")

    def client_tls(self) -> ClientTls | None:
        from tokenloom.tls import ClientTls

        given = self.ca_cert, self.client_cert, self.client_key, self.tls_name
        return ClientTls(*given) if self.tls or any(given) else None


@dataclass(frozen=True)
class Settings:
    model: str | None = option(None, "Needed only if the router has several.", metavar="NAME")
    adapter: str | None = option(None, "One of the model's adapters.", metavar="NAME")
    max_tokens: int | None = option(None, "Most tokens in an answer. Unset: until the context is full.", _count, "N")
    temperature: float | None = option(None, "0 is greedy. Unset: the model's.", number, "T")
    top_p: float | None = option(None, "Keep the likeliest tokens up to this probability.", number, "P")
    top_k: int | None = option(None, "Keep this many of the likeliest tokens.", _count, "K")
    seed: int | None = option(None, "The same seed gives the same answer.", integer(-(2**63), 2**63 - 1), "N")
    stop: tuple[str, ...] = option((), "End the answer before this text. May be repeated.", metavar="TEXT")


@dataclass(frozen=True)
class Prompt:
    prompt: str | None = option(
        None, "The text to continue; - reads standard input.", metavar="PROMPT", positional=True
    )
    chat: bool = option(False, "Send the prompt as a user's message, through the chat template. --image does so too.")


@dataclass(frozen=True)
class Attachments:
    image: tuple[str, ...] = option(
        (), "A PNG, JPEG or WebP file for the first message. May be repeated.", metavar="FILE"
    )

    def read(self) -> list[bytes]:
        try:
            return [Path(path).expanduser().read_bytes() for path in self.image]
        except OSError as error:
            raise StartupError(f"--image is {error.filename!r}, which cannot be read: {error.strerror}") from None


@dataclass(frozen=True)
class Conversation:
    system: str | None = option(None, "A system message to open with.", metavar="TEXT")


@contextlib.contextmanager
def connect(target: Target) -> Iterator[Client]:
    from tokenloom.client import Client

    with Client(target.address, api_key=target.api_key, tls=target.client_tls()) as client:
        try:
            client.list_models()
        except UnavailableError as error:
            if "refused" in str(error):
                advice = "; start one with `tokenloom serve`"
            else:
                advice = f" {'over' if target.client_tls() else 'without'} TLS: {error}"
            raise UnavailableError(f"no router answers at {target.address}{advice}") from None
        except UnauthenticatedError:
            if target.api_key:
                raise
            raise UnauthenticatedError("the router needs an API key; give --api-key or TOKENLOOM_API_KEY") from None
        yield client


def _print_stream(responses: Iterable[GenerateResponse]) -> str:
    pieces = []
    try:
        for response in responses:
            pieces += [choice.text for choice in response.choices]
            print(*(choice.text for choice in response.choices), end="", flush=True)
    finally:
        if pieces:
            print()
    return "".join(pieces)


def _generate(given: Prompt, attached: Attachments, target: Target, settings: Settings) -> None:
    if given.prompt is None:
        raise StartupError("generate needs a PROMPT; see `tokenloom generate --help`")
    text = _typed(sys.stdin.read) if given.prompt == "-" else given.prompt
    images = attached.read()
    with connect(target) as client:
        messages: list[Message] = [{"role": "user", "content": text, "images": images}] if given.chat or images else []
        _print_stream(client.stream(None if messages else text, messages=messages, **asdict(settings)))


def _chat(conversation: Conversation, attached: Attachments, target: Target, settings: Settings) -> None:
    history: list[Message] = [{"role": "system", "content": conversation.system}] if conversation.system else []
    interactive, images = sys.stdin.isatty(), attached.read()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
    with connect(target) as client, contextlib.suppress(EOFError):
        while True:
            line = _typed(lambda: input("> " if interactive else "")).strip()
            if not line:
                continue
            asked: list[Message] = [*history, {"role": "user", "content": line, "images": images}]
            try:
                answer = _print_stream(client.stream(messages=asked, **asdict(settings)))
                history, images = [*asked, {"role": "assistant", "content": answer}], []
            except (KeyboardInterrupt, InvalidArgumentError) as error:
                if not interactive:
                    raise
                print(f"[{str(error) or 'stopped'}]", file=sys.stderr)
    if interactive:
        print()  # Ctrl-D leaves the cursor after the prompt


def _typed(read: Callable[[], str]) -> str:
    """Depending on the locale, bytes that are not UTF-8 fail when they are read or when they are sent."""
    try:
        return read().encode().decode("utf-8-sig")
    except UnicodeError:
        raise InvalidArgumentError("the input is not valid UTF-8") from None


def _status(target: Target) -> None:
    from rich.console import Console
    from rich.table import Table

    with connect(target) as client:
        models = client.list_models()
    if not models:
        raise UnavailableError(f"the router at {target.address} has no ready worker")
    console = Console(highlight=False, markup=False)
    for model in models:
        answers = "reproducible" if model.reproducible else "not bit-reproducible"
        images = f", up to {model.max_images} images" if model.max_images else ""
        cache = f"{model.kv_cache_dtype} KV cache" if model.kv_cache_dtype not in ("", model.dtype) else ""
        types = ", ".join(filter(None, (model.dtype, model.quantization, cache)))
        console.print(f"{model.name}: {types}, context {model.max_model_len}{images}, {answers}", soft_wrap=True)
        columns = ("running", "waiting", "KV cache", *(["adapters"] if model.adapters else []))
        table = Table("worker", "device", "kernels", *columns, box=None)
        for worker in model.workers:
            load = (worker.running, worker.waiting, f"{worker.kv_cache_usage:.0%}", len(worker.loaded_adapters))
            table.add_row(worker.address, worker.device, worker.kernels, *map(str, load[: len(columns)]))
        console.print(table)
        if model.adapters:
            console.print(f"adapters: {some_of(model.adapters[:_SHOWN_ADAPTERS], len(model.adapters))}", soft_wrap=True)


GENERATE = Command("Stream the continuation of a prompt.", (Prompt, Attachments, Target, Settings), _generate)
CHAT = Command(
    "Talk to the model. Ctrl-C stops a reply, Ctrl-D leaves.", (Conversation, Attachments, Target, Settings), _chat
)
STATUS = Command("Show a router's models and workers.", (Target,), _status)
