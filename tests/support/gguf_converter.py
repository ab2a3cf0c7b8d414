"""Runs llama.cpp's converter on many tiny checkpoints. It is a program, since the converter has its own `gguf`.

Usage: python gguf_converter.py LLAMA_CPP FOLDER... Each folder gets model.gguf, or converter.log if that fails.
"""

import json
import sys
import traceback
from pathlib import Path

sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]


def convert(folder):
    import conversion
    import gguf

    # transformers drops the keys that it has renamed, and the converter needs some.
    config = conversion.ModelBase.load_hparams(folder, False) | json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))

    class Converter(converter):
        model_arch = converter.model_arch

        def modify_tensors(self, data, name, layer):
            if self.model_arch == gguf.MODEL_ARCH.BAICHUAN and "W_pack" not in name:  # it would recurse without end
                yield from conversion.ModelBase.modify_tensors(self, data, name, layer)
            else:  # it returns StableLM's stacked norms where it means to yield them
                yield from (yield from super().modify_tensors(data, name, layer)) or ()

    fused = dict.fromkeys(["fuse_qkv", "fuse_gate_up_exps"], "fused" in folder.name)
    converter.no_mtp = True
    model = Converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True, hparams=config, **fused)
    writing = getattr(model, "impl", model)  # Mistral 3's has another do the work
    writing.set_vocab = lambda: writing.gguf_writer.add_tokenizer_model("none")  # it takes only published tokenizers
    model.write()


for each in map(Path, sys.argv[2:]):
    try:
        convert(each)
    except Exception:
        (each / "converter.log").write_text(traceback.format_exc())
