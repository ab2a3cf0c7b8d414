"""Certificates and keys in PEM files, checked before gRPC sees them, since its own errors name no cause."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import grpc

from tokenloom.errors import StartupError
from tokenloom.protocol.transport import GrpcOptions

File = str | os.PathLike[str]


@dataclass(frozen=True)
class ClientTls:
    """With no arguments, it trusts the public authorities and shows no certificate."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    name: str | None = None  # in the server's certificate, if that is not the host that is dialled

    @property
    def options(self) -> GrpcOptions:
        return [("grpc.ssl_target_name_override", self.name)] if self.name else []

    def credentials(self) -> grpc.ChannelCredentials:
        key, cert = read_identity(self.cert, self.key) if self.cert or self.key else (None, None)
        return grpc.ssl_channel_credentials(read_authorities(self.ca) if self.ca else None, key, cert)


def read_file(path: File) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def read_authorities(path: File) -> bytes:
    content = read_file(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise StartupError(f"{path} does not hold PEM certificates") from None
    return content


def read_identity(cert: File | None, key: File | None) -> tuple[bytes, bytes]:
    """The key, and the certificate chain."""
    if not (cert and key):
        raise StartupError(f"{cert or key} is given without its {'key' if cert else 'certificate'}")

    def refuse_password() -> NoReturn:
        raise StartupError(f"{key} is encrypted; give a key that needs no password")

    content = read_file(key), read_authorities(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        reason = str(getattr(error, "reason", None) or "not a PEM key").lower().replace("_", " ")
        raise StartupError(f"{key} cannot serve as the key of {cert}: {reason}") from None
    return content
