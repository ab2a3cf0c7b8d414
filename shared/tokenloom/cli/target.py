"""The router that a client command talks to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.config.flags import address, option
from tokenloom.errors import UnauthenticatedError, UnavailableError

if TYPE_CHECKING:
    from tokenloom.client import Client
    from tokenloom.tls import ClientTls
    from tokenloom.v1.inference_pb2 import Model


@dataclass(frozen=True)
class Target:
    address: str = option("localhost:50051", "The router's gRPC host:port.", address, "ADDR", heading="connection")
    api_key: str | None = option(None, "An API key, for a router that asks for one.", metavar="KEY", secret=True)
    tls: bool = option(False, "Connect over TLS. Any certificate option, or --tls-name, implies it.")
    ca_cert: str | None = option(
        None, "PEM certificates of the authorities to trust. Unset: the public ones.", metavar="FILE"
    )
    client_cert: str | None = option(None, "A certificate chain to show to the router.", metavar="FILE")
    client_key: str | None = option(None, "The private key of --client-cert.", metavar="FILE")
    tls_name: str | None = option(None, "The name in the router's certificate. Unset: its host.", metavar="NAME")

    def client_tls(self) -> ClientTls | None:
        from tokenloom.tls import ClientTls

        given = self.ca_cert, self.client_cert, self.client_key, self.tls_name
        return ClientTls(*given) if self.tls or any(given) else None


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


def ready_models(client: Client, target: Target, timeout: float | None = None) -> list[Model]:
    if models := client.list_models(timeout=timeout):
        return models
    raise UnavailableError(f"the router at {target.address} has no ready worker")


def generates(model: Model) -> bool:
    return model.task in ("generate", "")  # an older router does not say
