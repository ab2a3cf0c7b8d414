"""API keys: the file that lists them, and whose request a call is."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.config.flags import integer, one_of
from tokenloom.errors import StartupError, UnauthenticatedError
from tokenloom.serving.watched import Watched
from tokenloom.text_files import decode_text
from tokenloom.tls import read_file


@dataclass(frozen=True, slots=True)
class Tenant:
    """Keys with one name are one tenant, so that a key can be replaced without a gap."""

    name: str
    weight: int = 1
    min_priority: int = 0  # the most urgent that it may be towards other tenants
    max_choices: int | None = None  # in progress at once
    tokens_per_minute: int | None = None  # of prompts and answers
    metrics: str = "own"  # whose series /metrics shows to it: own, or all

    def grant(self, priority: int) -> int:
        return max(priority, self.min_priority)


ANYONE = Tenant("", min_priority=-(2**31))


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", text):
        raise ValueError("expected 1 to 64 letters, digits or any of . _ @ -")
    return text


_SETTINGS: Mapping[str, Callable[[str], Any]] = {
    "name": _name,
    "weight": integer(1, 1_000_000),
    "min_priority": integer(-(2**31), 2**31 - 1),
    "max_choices": integer(1),
    "tokens_per_minute": integer(1, 10**12),
    "metrics": one_of("own", "all"),
}


class ApiKeys:
    def __init__(self, path: str | None, key: str | None = None) -> None:
        """Of --api-keys-file and --api-key."""
        self.required = bool(path or key)
        self.file = Watched("api_keys", [path], partial(_read_keys, path), partial(_salvage, path)) if path else None
        self._given = {_digest(key): Tenant("default")} if key else {}
        if self.file and not self.file.value and not key:
            raise StartupError(f"{path} lists no API key; write one on each line")

    def find(self, key: str) -> Tenant | None:
        digest = _digest(key)  # by hash, so that the time of the search says nothing of the keys
        return (self.file.value.get(digest) if self.file else None) or self._given.get(digest)

    def tenant_of(self, key: str) -> Tenant:
        if not self.required:
            return ANYONE
        if not key:
            raise UnauthenticatedError("this server needs an API key, sent as `authorization: Bearer KEY`")
        if tenant := self.find(key):
            return tenant
        raise UnauthenticatedError("the API key is not valid")


def _read_keys(path: str) -> dict[str, Tenant]:
    """No error quotes the file, since any word of it may be a key."""
    try:
        keys, problems = _parse(decode_text(read_file(path)), {})
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None
    if problems:
        raise StartupError(f"{path}, {problems[0]}")
    return keys


def _salvage(path: str, before: Mapping[str, Tenant]) -> dict[str, Tenant]:
    """After a faulty edit, a key works only if the file still lists it."""
    try:
        return _parse(decode_text(read_file(path), errors="replace"), before)[0]
    except StartupError:
        return {}


def _parse(text: str, before: Mapping[str, Tenant]) -> tuple[dict[str, Tenant], list[str]]:
    """Tenants by their key's SHA-256, and the faults. A key on a faulty line keeps its settings from `before`."""
    by_key: dict[str, Tenant] = {}
    by_name: dict[str, Tenant] = {}
    problems = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        digest = ""
        try:
            digest = _listed_digest(words[0])
            tenant = _tenant(f"key-{digest[:12]}", words[1:])
            if by_key.get(digest, tenant) != tenant:
                raise ValueError("an earlier line has the same key, with other settings")
            if by_name.setdefault(tenant.name, tenant) != tenant:
                raise ValueError("an earlier line has the same name, with other settings")
            by_key[digest] = tenant
        except ValueError as error:
            problems.append(f"line {number}: {error}")
            if digest in before:
                by_key.setdefault(digest, before[digest])
    return by_key, problems


def _listed_digest(key: str) -> str:
    if re.fullmatch(r"sha256:[0-9a-fA-F]{64}", key):
        return key.removeprefix("sha256:").lower()
    if re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", key):
        return _digest(key)
    raise ValueError("a line starts with a key of letters, digits and . _ ~ + / -, or with sha256: and its hash")


def _tenant(default_name: str, words: Sequence[str]) -> Tenant:
    settings: dict[str, Any] = {}
    for position, (name, _, value) in enumerate((word.partition("=") for word in words), 2):
        if name not in _SETTINGS or name in settings:
            raise ValueError(
                f"word {position} must be name=NAME or another of {', '.join(_SETTINGS)}, each at most once"
            )
        try:
            settings[name] = _SETTINGS[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return Tenant(settings.pop("name", default_name), **settings)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
