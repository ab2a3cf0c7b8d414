"""Converts a model for a peer: `python -m` this, KIND, its folder, the source, the target and a file of texts.

It runs in the peers' environment. The steps are those of sentence-transformers' own exports: ONNX Runtime's fused
graph and its dynamic int8, and OpenVINO's 16-bit weights and its calibrated int8.
"""

import json
import sys
from pathlib import Path
from typing import Any

_INPUTS = ["input_ids", "attention_mask"]


def _plain(folder: Path, source: Path, target: Path, texts: list[str]) -> None:
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
            return self.model(input_ids=ids, attention_mask=mask)[0]

    example = transformers.AutoTokenizer.from_pretrained(folder)(texts[:2], padding=True, return_tensors="pt")
    axes = {name: {0: "texts", 1: "tokens"} for name in (*_INPUTS, "hidden")}
    names: dict[str, Any] = {"input_names": _INPUTS, "output_names": ["hidden"], "dynamic_axes": axes}
    inputs = tuple(example[name] for name in _INPUTS)
    torch.onnx.export(Encoder().eval(), inputs, str(target / "model.onnx"), dynamo=False, opset_version=17, **names)


def _onnx(folder: Path, source: Path, target: Path, texts: list[str]) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    config = json.loads((folder / "config.json").read_text())
    model = optimize_model(str(source / "model.onnx"), "bert", config["num_attention_heads"], config["hidden_size"])
    print("fused:", {name: count for name, count in model.get_fused_operator_statistics().items() if count})
    model.save_model_to_file(str(target / "model.onnx"))


def _onnx_int8(folder: Path, source: Path, target: Path, texts: list[str]) -> None:
    """Without VNNI, products of full bytes saturate, so its documentation says to reduce the weights' range."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    files = (source / "model.onnx", target / "model.onnx")
    quantize_dynamic(*files, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8, extra_options=types)


def _openvino(folder: Path, source: Path, target: Path, texts: list[str]) -> None:
    import openvino

    openvino.save_model(openvino.convert_model(source / "model.onnx"), target / "model.xml", compress_to_fp16=True)


def _openvino_int8(folder: Path, source: Path, target: Path, texts: list[str]) -> None:
    import nncf
    import numpy as np
    import openvino
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    ids = [np.array([each.ids]) for each in tokenizer.encode_batch(texts)]
    samples = nncf.Dataset([dict(zip(_INPUTS, (each, np.ones_like(each)), strict=True)) for each in ids])
    model = openvino.Core().read_model(source / "model.xml")
    quantized = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(texts))
    openvino.save_model(quantized, target / "model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    steps = {"plain": _plain, "onnx": _onnx, "onnx-int8": _onnx_int8}
    steps |= {"openvino": _openvino, "openvino-int8": _openvino_int8}
    kind, *paths = sys.argv[1:]
    model_folder, source_folder, target_folder, texts_file = map(Path, paths)
    target_folder.mkdir(exist_ok=True)
    steps[kind](model_folder, source_folder, target_folder, json.loads(texts_file.read_text()))
