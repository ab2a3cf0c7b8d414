"""The reference ops away from the CPU, on a simulated device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.checkpoints import load_oracle, save_tiny
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.simulated_gpu import report_memory

ELSEWHERE = torch.device("meta")
SMALL = {"device": "meta", "max_batch_size": 2, "max_batch_tokens": 80, "swap_space": 0}
PROMPTS = [random_tokens(3), random_tokens(70)]
EVERY_SETTING = request(
    PROMPTS[0], top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.2, logit_bias={4: 1}, logprobs=1
)
every_family = pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2"])


class Remote(torch.Tensor):
    """Claims to be on another device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=ELSEWHERE)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("only valid under SimulatedDevice")

    def tolist(self):
        return self.inner.tolist()


class SimulatedDevice(TorchDispatchMode):
    """Like a GPU, it refuses an op that mixes its tensors with the host's."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if remote and any(not isinstance(tensor, Remote) and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{function} mixes devices")
        if kwargs.get("device") is not None:
            remote, kwargs["device"] = kwargs["device"] == ELSEWHERE, torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.inner, (args, kwargs))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, Remote, result) if remote else result


@every_family
def test_no_tensor_is_left_on_the_host(tmp_path, monkeypatch, family):
    oracle = load_oracle(save_tiny(tmp_path, family))
    [expected] = run(engine_for(tmp_path), EVERY_SETTING)
    report_memory(monkeypatch)
    with SimulatedDevice():
        engine = engine_for(tmp_path, **SMALL)
        assert isinstance(engine.runner.stage.caches[0].keys, Remote)
        assert_matches_oracle(engine, oracle, PROMPTS, new_tokens=3)
        assert run(engine, EVERY_SETTING)[0].tokens == expected.tokens
        for dtype in ("float16", "bfloat16"):
            [answer] = run(engine_for(tmp_path, **SMALL, dtype=dtype), EVERY_SETTING)
            assert answer.logprobs[0].top[0][1] == pytest.approx(expected.logprobs[0].top[0][1], abs=0.3)
        with pytest.raises(RuntimeError, match="mixes devices"):
            torch.zeros(2, device=ELSEWHERE) + torch.zeros(2)
