"""The quantized checkpoints that the benchmark writes for vLLM, read back by the format's own library."""

import pytest
import transformers

from benchmarks.engines import vllm_weights
from tests.support.checkpoints import save_tiny


@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 7)])
def test_every_weight_comes_back_within_half_a_level(tmp_path, monkeypatch, bits, levels):
    model = save_tiny(tmp_path / "model", "llama", hidden_size=64, intermediate_size=128, num_attention_heads=4)
    monkeypatch.setattr("sys.argv", ["", str(model), str(tmp_path / "out"), str(bits)])
    vllm_weights.main()
    load = transformers.AutoModelForCausalLM.from_pretrained
    original = load(model)
    restored = load(tmp_path / "out", quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    for name, weight in original.state_dict().items():
        error = (restored.state_dict()[name] - weight).abs().max()
        assert 0 < error <= 0.51 * weight.abs().max() / levels if "_proj" in name else error == 0
