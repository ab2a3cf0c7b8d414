"""Runs a file in OpenAI's batch format. Each body goes to the router's HTTP port as it is, so every field works."""

import asyncio
import hashlib
import http.client
import json
import socket
import ssl
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from tokenloom.cli.answer_file import AnswerFile, Row, foreign, stored_rows
from tokenloom.cli.target import Target
from tokenloom.errors import StartupError, TokenloomError, UnavailableError, quote


@dataclass(frozen=True)
class BatchRequest:
    place: str
    custom_id: str | int
    url: str
    body: dict[str, Any]

    @property
    def answer_id(self) -> str:
        """A hash of the request. Most files count their custom_ids from 1, so those do not tell two files apart."""
        spelled = json.dumps([self.custom_id, self.url, self.body], sort_keys=True)
        return f"batch_req_{hashlib.sha256(spelled.encode()).hexdigest()[:32]}"


def is_batch(first: object) -> bool:
    return isinstance(first, dict) and isinstance(first.get("body"), dict)


def read_batch(records: Sequence[tuple[str, object]]) -> list[BatchRequest]:
    requests: dict[str | int, BatchRequest] = {}
    for place, record in records:
        match record:
            case {"custom_id": str() | int() as label, "url": str(url), "body": dict(body)} if (
                url.startswith("/") and url.isascii()
            ):
                if label in requests:
                    raise StartupError(
                        f"{place} has the custom_id {quote(str(label))}, as {requests[label].place} does"
                    )
                requests[label] = BatchRequest(
                    place, label, url, body | ({"stream": False} if "stream" in body else {})
                )
            case _:
                raise StartupError(f"{place} needs a custom_id, a url such as /v1/chat/completions, and a body")
    return list(requests.values())


async def run_openai_batch(
    requests: Sequence[BatchRequest], output: str | None, concurrency: int, target: Target, http_port: int
) -> None:
    """Answers are written as they come, in any order. Those that `output` has are not asked again."""
    done = _stored_answers(requests, output)
    answers, loop = AnswerFile(output, len(requests), len(done)), asyncio.get_running_loop()
    poster, threads = _Poster(target, http_port), ThreadPoolExecutor(concurrency)

    async def ask(request: BatchRequest) -> Row:
        while True:
            if isinstance(outcome := await loop.run_in_executor(threads, poster.post, request), dict):
                return outcome
            await asyncio.sleep(outcome)

    async def work_through(queue: Iterator[BatchRequest]) -> None:
        for request in queue:
            response = await ask(request)
            row = {"id": request.answer_id, "custom_id": request.custom_id, "response": response, "error": None}
            answers.write(row)
            done[request.custom_id], usage = row, response["body"].get("usage") or {}
            answers.count(usage.get("completion_tokens", usage.get("output_tokens", 0)), _has_failed(row))

    queue = iter([each for each in requests if each.custom_id not in done])
    try:
        with answers.opened():
            await asyncio.gather(*(work_through(queue) for _ in requests[:concurrency]))
    finally:
        poster.cancel()
    if failed := [each for each in requests if _has_failed(done[each.custom_id])]:
        reason = done[failed[0].custom_id]["response"]["body"].get("error", {}).get("message", "see its response")
        raise TokenloomError(f"{len(failed)} of {len(requests)} requests failed, first {failed[0].place}: {reason}")


def _stored_answers(requests: Sequence[BatchRequest], output: str | None) -> dict[str | int, Row]:
    asked, done = {each.custom_id: each for each in requests}, {}
    for row in stored_rows(output):
        label = row.get("custom_id")
        if not isinstance(label, str | int) or label not in asked or "response" not in row:
            raise foreign(output)
        if row.get("id") != asked[label].answer_id:
            raise StartupError(
                f"--output is {output!r}, whose answer to {quote(str(label))} is for another request than "
                f"{asked[label].place}; remove that answer's line, or name a new file"
            )
        done[label] = row
    return done


def _has_failed(row: Row) -> bool:
    return bool(row["response"]["status_code"] != 200)


class _Poster:
    def __init__(self, target: Target, port: int) -> None:
        self._host, self._port = target.address.removeprefix("dns:///").rpartition(":")[0].strip("[]"), port
        self._headers = {"authorization": f"Bearer {target.api_key.strip()}"} if target.api_key else {}
        self._name, self._tls = target.tls_name or self._host, None
        if target.client_tls():
            self._tls = ssl.create_default_context(cafile=target.ca_cert)
            if target.client_cert:
                self._tls.load_cert_chain(target.client_cert, target.client_key)
        self._open: set[http.client.HTTPConnection] = set()

    def post(self, request: BatchRequest) -> Row | float:
        """The response, or the seconds to wait before trying again."""
        try:
            with closing(connection := http.client.HTTPConnection(self._host, self._port)):
                connection.connect()
                if self._tls:
                    connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=self._name)
                self._open.add(connection)
                connection.request("POST", request.url, json.dumps(request.body), self._headers)
                reply = connection.getresponse()
                body = json.loads(reply.read())
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise UnavailableError(f"no answer from --http-port {self._port} to {request.place}: {error}") from None
        finally:
            self._open.discard(connection)
        if reply.status == 429 and (wait := reply.getheader("retry-after-ms")):
            return int(wait) / 1000
        if reply.status in (401, 503):  # not this request's fault, so the next run must ask it again
            raise UnavailableError(f"the server refused {request.place}: {json.dumps(body)}")
        return {"status_code": reply.status, "request_id": reply.getheader("x-request-id"), "body": body}

    def cancel(self) -> None:
        """Ends the requests in flight, for whose threads the process would else wait at its exit."""
        for connection in list(self._open):
            with suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)
