import pytest
import torch

from tests.support.packed_texts import RULES, check_attention, check_pooling


def cuda_ops(place, dtype):
    from tests.support.kernel_kit import Kit  # it needs Triton

    return Kit(place, dtype).ops()


@pytest.mark.parametrize("rule", RULES)
def test_each_text_attends_to_itself_alone_with_the_same_bits_in_any_batch(place, rule):
    dtype, tolerance = (torch.float16, 1e-2) if rule == "biases" else (torch.float32, 2e-5)
    lengths = (1, 133) if rule == "window" else (66, 2)
    check_attention(cuda_ops(place, dtype), rule, lengths, 2, 1, 24, place, dtype, tolerance)


def test_pooling_follows_a_worked_example(place):
    check_pooling(cuda_ops(place, torch.float32), place)


@pytest.mark.parametrize(
    ("family", "options", "tolerance"), [("qwen3", {"dtype": "float32"}, 1e-4), ("mpnet", {}, 5e-3)]
)
def test_an_engine_gives_the_vectors_that_a_cpu_gives(place, tmp_path, monkeypatch, family, options, tolerance):
    pooling = pytest.importorskip("tests.support.pooling")  # it needs the router's libraries
    monkeypatch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", lambda *_: [])  # it takes the interpreter long
    model, texts = pooling.save_transformer(tmp_path, family, num_hidden_layers=1), ["Why?", "So."]
    served = pooling.Pooler(model, device="cuda", task="embed", max_batch_tokens=256, **options)
    assert (served.card.kernels.split()[0], served.card.dtype) == ("triton", options.get("dtype", "float16"))
    wanted = pooling.Pooler(model, dtype="float32", task="embed")(texts)
    assert abs(served(texts) - wanted).max() < tolerance * abs(wanted).max()
