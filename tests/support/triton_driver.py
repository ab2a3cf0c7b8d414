"""Runs in tritonclient's own environment: a call on each line of standard input, and its result on a line of output."""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton
from google.protobuf.json_format import MessageToDict

import tokenloom.client  # noqa: F401  (a user's process may hold both clients)


def arguments(request):
    """`inputs` maps names to a string, a bool, or an object to send as JSON."""
    tensors = []
    for name, value in request["inputs"].items():
        if isinstance(value, bool):
            kind, array = "BOOL", np.array([value])
        else:
            kind, array = "BYTES", np.array([(value if isinstance(value, str) else json.dumps(value)).encode()], object)
        tensors.append(triton.InferInput(name, [1], kind).set_data_from_numpy(array))
    return request | {"inputs": tensors, "outputs": list(map(triton.InferRequestedOutput, request.get("outputs", ())))}


def described(result):
    response = result.get_response()
    found = {"id": response.id, **{name: each.ListFields()[0][1] for name, each in response.parameters.items()}}
    for output in response.outputs:
        values = result.as_numpy(output.name).tolist()
        found[output.name] = [value.decode() if isinstance(value, bytes) else value for value in values]
    return found


def failure(error):
    return {"error": error.message(), "status": error.status(), "triton_final_response": True}


def stream(client, requests, headers=None):
    arrived, responses = queue.Queue(), []
    client.start_stream(
        lambda result, error: arrived.put(failure(error) if error else described(result)), headers=headers
    )
    for request in requests:
        client.async_stream_infer(**arguments(request))
    client.stop_stream()  # half-closes, and waits for the end
    while not arrived.empty():
        responses.append(arrived.get())
    return responses


for line in sys.stdin:
    address, method, given = json.loads(line)
    with triton.InferenceServerClient(address) as client:
        try:
            if method == "stream":
                answer = stream(client, **given)
            elif method == "infer":
                answer = described(client.infer(**arguments(given)))
            elif not isinstance(answer := getattr(client, method)(**given), bool):
                answer = MessageToDict(answer, preserving_proto_field_name=True)
        except triton.InferenceServerException as error:
            answer = failure(error)
    print(json.dumps(answer), flush=True)
