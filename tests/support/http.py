"""Ways to call a router's HTTP port: the OpenAI SDK, plain requests and bare sockets."""

import contextlib
import http.client
import json
import socket
from types import SimpleNamespace

import openai


def sdk(server, api_key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.http_port}/v1", api_key=api_key, max_retries=0, http_client=direct
    )


def call(server, path, body=None, headers=None, tls=None, method=None):
    """A POST if there is a body, which is bytes or becomes JSON. `tls` is an SSL context."""
    kind, options = (http.client.HTTPSConnection, {"context": tls}) if tls else (http.client.HTTPConnection, {})
    with contextlib.closing(kind("127.0.0.1", server.http_port, timeout=60, **options)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        reply = connection.getresponse()
        text = reply.read().decode()
    value = json.loads(text) if reply.headers["content-type"] == "application/json" else None
    return SimpleNamespace(status=reply.status, headers=reply.headers, text=text, json=value)


def events(text):
    """Of a whole stream, which must end as OpenAI's does."""
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def named_events(text):
    """Of a whole stream of Responses or Messages, in which each event is named by its type."""
    *chunks, rest = text.split("\n\n")
    pairs = [chunk.split("\ndata: ") for chunk in chunks]
    values = [json.loads(data) for _, data in pairs]
    assert ([name for name, _ in pairs], rest) == ([f"event: {value['type']}" for value in values], "")
    return values


def send_raw(server, body, head="", path="/v1/completions", window=None):
    """The open socket, with nothing read from it. `window` is the size of its receive buffer."""
    data, client = json.dumps(body).encode(), socket.socket()
    if window:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.http_port))
    client.sendall(f"POST {path} HTTP/1.1\r\nhost: here\r\n{head}content-length: {len(data)}\r\n\r\n".encode() + data)
    return client


def read_reply(client):
    reply = http.client.HTTPResponse(client)
    reply.begin()
    return reply
