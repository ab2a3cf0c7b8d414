"""The model as a KServe client sees it: its named tensors, and their bytes."""

import struct
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError, NotFoundError, quote
from tokenloom.kserve.v2 import kserve_pb2 as pb

VERSION = "1"  # perf_analyzer needs a whole number
PLATFORM = "tokenloom"

EXTRA_OUTPUTS = {
    "finish_reason": "BYTES",
    "cumulative_logprob": "FP32",
    "logprobs": "BYTES",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
_OUTPUTS = {"text_output": "BYTES", **EXTRA_OUTPUTS}
_INPUTS = {
    "text_input": "BYTES",
    "stream": "BOOL",
    "sampling_parameters": "BYTES",
    "exclude_input_in_output": "BOOL",
    **{f"return_{name}": "BOOL" for name in EXTRA_OUTPUTS},
}
_CONFIG_TYPES = {"BYTES": pb.TYPE_STRING, "BOOL": pb.TYPE_BOOL, "FP32": pb.TYPE_FP32, "UINT32": pb.TYPE_UINT32}
_LENGTH = struct.Struct("<I")


def check_version(version: str) -> None:
    if version not in ("", VERSION):
        raise NotFoundError(
            f"version {quote(version)} does not exist; every model has only version {VERSION}", param="model_version"
        )


def metadata(model: str) -> pb.ModelMetadataResponse:
    response = pb.ModelMetadataResponse(name=model, versions=[VERSION], platform=PLATFORM)
    for name, datatype in _INPUTS.items():
        response.inputs.add(name=name, datatype=datatype, shape=[1])
    for name, datatype in _OUTPUTS.items():
        response.outputs.add(name=name, datatype=datatype, shape=_output_shape(name))
    return response


def config(model: str) -> pb.ModelConfig:
    response = pb.ModelConfig(name=model, platform=PLATFORM, backend=PLATFORM)
    response.model_transaction_policy.decoupled = True
    for name, datatype in _INPUTS.items():
        response.input.add(name=name, data_type=_CONFIG_TYPES[datatype], dims=[1], optional=name != "text_input")
    for name, datatype in _OUTPUTS.items():
        response.output.add(name=name, data_type=_CONFIG_TYPES[datatype], dims=_output_shape(name))
    return response


def read_inputs(request: pb.ModelInferRequest) -> dict[str, Any]:
    """The one element of each input, as a str or a bool."""
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgumentError(
            f"raw_input_contents has {len(raw)} entries, for {len(request.inputs)} inputs", param="raw_input_contents"
        )
    if len(request.outputs) > len(_OUTPUTS):
        raise InvalidArgumentError(
            f"outputs has {len(request.outputs)} entries; the model has {len(_OUTPUTS)}", param="outputs"
        )
    for output in request.outputs:
        if output.name not in _OUTPUTS:
            raise InvalidArgumentError(
                f"there is no output {quote(output.name)}; there are {', '.join(_OUTPUTS)}", param="outputs"
            )
        if "shared_memory_region" in output.parameters:
            raise InvalidArgumentError(
                f"output {output.name} is to go to shared memory, which is not supported", param="outputs"
            )
    values: dict[str, Any] = {}
    for index, tensor in enumerate(request.inputs):
        if tensor.name not in _INPUTS:
            raise InvalidArgumentError(
                f"there is no input {quote(tensor.name)}; there are {', '.join(_INPUTS)}", param="inputs"
            )
        if tensor.name in values:
            raise InvalidArgumentError(f"input {tensor.name} is given twice", param=tensor.name)
        values[tensor.name] = _element(tensor, raw[index] if raw else None)
    if "text_input" not in values:
        raise InvalidArgumentError("input text_input is missing", param="text_input")
    return values


def add_output(response: pb.ModelInferResponse, name: str, values: Sequence[Any]) -> None:
    """Always raw, since tritonclient does not read numbers from typed contents."""
    datatype = _OUTPUTS[name]
    if datatype == "BYTES":
        raw = b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, values))
    else:
        raw = struct.pack(f"<{len(values)}{'f' if datatype == 'FP32' else 'I'}", *values)
    response.outputs.add(name=name, datatype=datatype, shape=[len(values)])
    response.raw_output_contents.append(raw)


def _output_shape(name: str) -> list[int]:
    return [1 if name == "num_input_tokens" else -1]


def _element(tensor: pb.ModelInferRequest.InferInputTensor, raw: bytes | None) -> str | bool:
    name, datatype = tensor.name, _INPUTS[tensor.name]
    if tensor.datatype != datatype:
        raise InvalidArgumentError(
            f"input {name} has datatype {quote(tensor.datatype)}; it must be {datatype}", param=name
        )
    if tensor.shape[:3] not in ([], [1], [1, 1]):  # the last is from clients that add a batch dimension
        raise InvalidArgumentError(
            f"input {name} has shape {tensor.shape[:8]}; it must be [1], so one in a request", param=name
        )
    if "shared_memory_region" in tensor.parameters:
        raise InvalidArgumentError(f"input {name} is in shared memory, which is not supported", param=name)
    elements: Sequence[bytes | int]
    if raw is None:
        elements = tensor.contents.bool_contents if datatype == "BOOL" else tensor.contents.bytes_contents
    elif datatype == "BOOL":
        elements = raw
    elif raw[:4] == _LENGTH.pack(max(0, len(raw) - 4)):
        elements = [raw[4:]]
    else:
        raise InvalidArgumentError(
            f"input {name} must be a 4-byte little-endian length, then that many bytes", param=name
        )
    if len(elements) != 1:
        raise InvalidArgumentError(f"input {name} has {len(elements)} elements; it must have 1", param=name)
    try:
        return element.decode() if isinstance(element := elements[0], bytes) else bool(element)
    except UnicodeError:
        raise InvalidArgumentError(f"input {name} is not valid UTF-8", param=name) from None
