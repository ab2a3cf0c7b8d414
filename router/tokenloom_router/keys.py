"""API keys: the file that lists them, and whose request a call is."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.config.flags import integer
from tokenloom.errors import StartupError, UnauthenticatedError
from tokenloom.serving.watched import Watched
from tokenloom.tls import read_file


@dataclass(frozen=True, slots=True)
class Tenant:
    """Keys with one name are one tenant, so that a key can be replaced without a gap."""

    name: str
    weight: int = 1
    min_priority: int = 0  # the most urgent that it may be towards other tenants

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
}


class ApiKeys:
    def __init__(self, path: str | None) -> None:
        self.file = Watched("api_keys", [path], lambda: read_keys(path)) if path else None
        if self.file and not self.file.value:
            raise StartupError(f"{path} lists no API key; write one on each line")

    def tenant_of(self, key: str) -> Tenant:
        if self.file is None:
            return ANYONE
        if not key:
            raise UnauthenticatedError("this server needs an API key, sent as `authorization: Bearer KEY`")
        # By hash, so that the time of the search says nothing of the keys.
        if tenant := self.file.value.get(_digest(key)):
            return tenant
        raise UnauthenticatedError("the API key is not valid")


def read_keys(path: str) -> dict[str, Tenant]:
    """By the key's SHA-256. No error quotes the file, since any word of it may be a key."""
    try:
        lines = read_file(path).decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None
    by_key: dict[str, Tenant] = {}
    by_name: dict[str, Tenant] = {}
    for number, line in enumerate(lines, 1):
        try:
            if words := re.sub(r"(^|\s)#.*", "", line).split():
                digest, tenant = _entry(*words)
                if by_key.setdefault(digest, tenant) != tenant:
                    raise ValueError("an earlier line has the same key, with other settings")
                if by_name.setdefault(tenant.name, tenant) != tenant:
                    raise ValueError("an earlier line has the same name, with other settings")
        except ValueError as error:
            raise StartupError(f"{path}, line {number}: {error}") from None
    return by_key


def _entry(key: str, *words: str) -> tuple[str, Tenant]:
    if re.fullmatch(r"sha256:[0-9a-fA-F]{64}", key):
        digest = key.removeprefix("sha256:").lower()
    elif re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", key):
        digest = _digest(key)
    else:
        raise ValueError("a line starts with a key of letters, digits and . _ ~ + / -, or with sha256: and its hash")
    settings: dict[str, Any] = {}
    for position, (name, _, value) in enumerate((word.partition("=") for word in words), 2):
        if name not in _SETTINGS or name in settings:
            raise ValueError(f"word {position} must be name=NAME, weight=N or min_priority=N, each at most once")
        try:
            settings[name] = _SETTINGS[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return digest, Tenant(settings.pop("name", f"key-{digest[:12]}"), **settings)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
