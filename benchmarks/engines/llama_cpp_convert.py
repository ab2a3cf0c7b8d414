"""Runs llama.cpp's converter on FOLDER and writes OUT in F16, with the vocabulary's size in place of a tokenizer.

The converter knows only the tokenizers of published models. This needs llama.cpp's source on the path.
"""

import importlib
import sys
from pathlib import Path


def main() -> None:
    folder, out = map(Path, sys.argv[1:])
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    config = conversion.ModelBase.load_hparams(folder, False)
    if config["model_type"] == "granitemoehybrid":  # it knows only the published name, which transformers replaces
        config["layer_types"] = [kind.removeprefix("full_") for kind in config["layer_types"]]
    if config.get("q_lora_rank", 0) is None:  # llama.cpp would infer that from the published number of layers
        config["q_lora_rank"] = 0
    converter = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = converter.supports_mtp_export
    model = converter(folder, gguf.LlamaFileType.MOSTLY_F16, out, hparams=config)

    def set_vocab() -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])

    model.set_vocab = set_vocab
    model.write()


if __name__ == "__main__":
    main()
