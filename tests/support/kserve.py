"""KServe calls: by the real tritonclient, and by our own stubs for what it cannot send."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import grpc

from tests.support.tools import client_tool
from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom.kserve.v2.kserve_pb2_grpc import GRPCInferenceServiceStub


@contextlib.contextmanager
def triton_process():
    """Yields `call(server, method, **arguments)`. See `triton_driver.py`."""
    here = Path(__file__)
    command = [client_tool("triton/bin/python"), "-P", here.with_name("triton_driver.py")]
    env = os.environ | {"PYTHONPATH": str(here.parents[2] / "shared")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def call(server, method, **arguments):
            print(json.dumps([server.address, method, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield call
        finally:
            process.kill()


@contextlib.contextmanager
def stub_of(server):
    with grpc.insecure_channel(server.address) as channel:
        yield GRPCInferenceServiceStub(channel)


def infer_request(text="Hi", id="", stream=False, **sampling):
    """With typed contents, which tritonclient never sends."""
    request = pb.ModelInferRequest(id=id)
    for name, value in (("text_input", text), ("sampling_parameters", json.dumps(sampling))):
        request.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(value.encode())
    for name, value in (("stream", stream), ("exclude_input_in_output", True)):
        request.inputs.add(name=name, datatype="BOOL", shape=[1]).contents.bool_contents.append(value)
    return request


def text_of(response):
    return response.raw_output_contents[0][4:].decode()


def is_final(response):
    return response.parameters["triton_final_response"].bool_param
