"""`tokenloom quantize` on the CUDA back end."""

from tests.support.calibrating import calibrate
from tests.support.checkpoints import save_tiny


def test_it_calibrates_as_on_the_cpu(tmp_path, place, monkeypatch):
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", lambda *_: [])  # seconds, in the interpreter
    model = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1, hidden_size=32, num_attention_heads=2)
    options = {"kv_scales": "int8", "window": 24, "calibration_tokens": 48, "held_out_tokens": 24}
    cpu = calibrate(model, tmp_path / "cpu", **options).quality
    gpu = calibrate(model, tmp_path / "gpu", loading={"device": "cuda", "dtype": "float16"}, **options).quality
    assert abs(gpu.original_perplexity / cpu.original_perplexity - 1) < 0.02
    assert 0 < gpu.divergence < 2 * cpu.divergence
