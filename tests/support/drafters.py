"""MTP layers and EAGLE-3 heads for tiny models: written plainly on transformers' layers, trained briefly, and saved.

A head learns a few of its model's greedy answers by heart. Its drafts are mostly right on those, and wrong elsewhere.
"""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from tests.support.checkpoints import VOCAB_SIZE, edit_tensors
from tests.support.drafting import eager

_QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
_QWEN |= {"mtp_block": "layers.0"}


class Head(nn.Module):
    """`forward` takes hidden states and the tokens that follow them, and gives logits and its own states."""

    def __init__(self, model):
        super().__init__()
        self.served = [model.requires_grad_(False)]  # in a list, so that it is none of this module's parameters

    def randomize(self):
        generator = torch.Generator().manual_seed(1)
        for name, tensor in self.state_dict().items():
            is_gain = tensor.ndim == 1 and name.endswith("weight")
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.1 + is_gain)

    def learn(self, texts, steps=12):
        """Each text is a prompt and its answer."""
        with torch.no_grad():
            streams = [self.residual_stream(prompt + answer) for prompt, answer in texts]
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        for _ in range(steps):
            optimizer.zero_grad()
            for (prompt, answer), stream in zip(texts, streams, strict=True):
                tokens = torch.tensor(prompt + answer)
                logits, _ = self(self.read(stream)[:-2], tokens[1:-1])
                nn.functional.cross_entropy(logits[len(prompt) - 1 :], tokens[len(prompt) + 1 :]).backward()
            optimizer.step()
        return self

    def residual_stream(self, tokens):
        """The input of each of the model's layers, and then the result of the last."""
        base, stream = self.served[0].model, []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0][0]))
            for module in (*base.layers, base.norm)
        ]
        base(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return stream

    @torch.no_grad()
    def logits_of_drafts(self, tokens, drafts):
        """[len(drafts), vocabulary], each row computed from nothing."""
        hidden, rows = self.read(self.residual_stream(tokens[:-1])), []
        for count in range(len(drafts)):
            logits, states = self(hidden, torch.tensor(tokens[1:] + drafts[:count]))
            hidden = torch.cat([hidden, states[-1:]])
            rows.append(logits[-1])
        return torch.stack(rows)


class Mtp(Head):
    def __init__(self, model):
        super().__init__(model)
        base, self.is_qwen = model.model, model.config.model_type.startswith("qwen")
        like = max(index for index, layer in enumerate(base.layers) if hasattr(layer, "self_attn"))
        self.layer = MtpLayer(model.config, type(base.layers[like]), type(base.norm), like)
        self.randomize()

    def read(self, stream):
        return self.served[0].model.norm(stream[-1])

    def forward(self, hidden, tokens):
        model, positions = self.served[0], torch.arange(len(tokens))[None]
        rotation = model.model.rotary_emb(hidden[None], positions)
        states = self.layer(model.model.embed_tokens(tokens)[None], hidden[None], rotation, None, positions, None)[0]
        return model.lm_head(states), states

    def save(self, folder):
        """Into its model's checkpoint."""
        model, tensors = self.served[0], {}
        root = "mtp." if self.is_qwen else f"model.layers.{model.config.num_hidden_layers}."
        for name, tensor in self.layer.state_dict().items():
            module, _, rest = name.partition(".")
            renamed = _QWEN[module] if self.is_qwen else {"post_norm": "shared_head.norm"}.get(module, module)
            tensors[f"{root}{renamed}.{rest}".replace("mtp_block.", "")] = tensor
        if model.config.model_type != "qwen3_5_moe_text":  # the others' files have a module for each expert
            tensors = dict(each for item in tensors.items() for each in _unstacked(*item))
        if not self.is_qwen:
            tensors[f"{root}embed_tokens.weight"] = model.model.embed_tokens.weight
            tensors[f"{root}shared_head.head.weight"] = model.lm_head.weight
        edit_tensors(folder, lambda stored: stored | {name: each.detach().clone() for name, each in tensors.items()})
        return folder


def _unstacked(name, tensor):
    stack, _, kind = name.rpartition(".")
    if not stack.endswith("experts"):
        return [(name, tensor)]
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return [
        (f"{stack}.{index}.{part}.weight", weight)
        for index, expert in enumerate(tensor)
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True)
    ]


class Eagle3(Head):
    def __init__(self, model, taps, tokens=range(VOCAB_SIZE), own=("lm_head",), family="llama", layers=1, **flags):
        """`tokens` are its vocabulary, `own` the tables that it has itself, and `flags` are keys of its config."""
        super().__init__(model)
        self.window = flags.pop("sliding_window", None)
        size, self.taps, self.tokens, self.flags = model.config.hidden_size, taps, torch.tensor(tokens), flags
        shape = {"hidden_size": size, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
        shape |= {"intermediate_size": 64, "num_hidden_layers": layers, "max_position_embeddings": 32}
        self.config = transformers.AutoConfig.for_model(family, **shape, vocab_size=VOCAB_SIZE, rope_theta=500.0)
        self.config._attn_implementation = "sdpa"
        kind = Qwen3DecoderLayer if family == "qwen3" else LlamaDecoderLayer
        self.layers = nn.ModuleList(kind(self.config, index) for index in range(layers))
        attention = self.layers[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(attention, name, nn.Linear(2 * size, getattr(attention, name).out_features, bias=False))
        self.layers[0].hidden_norm, self.norm = LlamaRMSNorm(size), LlamaRMSNorm(size)
        self.fc = nn.Linear(len(taps) * size, size, bias=False)
        self.fc_norm = nn.ModuleList(LlamaRMSNorm(size) if flags.get("fc_norm") else nn.Identity() for _ in taps)
        self.input_norm = LlamaRMSNorm(len(taps) * size) if flags.get("norm_before_fc") else nn.Identity()
        self.embed_tokens = nn.Embedding(VOCAB_SIZE, size) if "embed_tokens" in own else None
        self.lm_head = nn.Linear(size, len(tokens), bias=False) if "lm_head" in own else None
        self.rotary = LlamaRotaryEmbedding(self.config)
        self.randomize()

    def read(self, stream):
        taps = [norm(stream[index]) for norm, index in zip(self.fc_norm, self.taps, strict=True)]
        return self.fc(self.input_norm(torch.cat(taps, 1)))

    def forward(self, hidden, tokens):
        model, first = self.served[0], self.layers[0]
        rotation = self.rotary(hidden[None], torch.arange(len(tokens))[None])
        mask = (
            torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).tril().triu(1 - (self.window or len(tokens)))
        )
        embedded = first.input_layernorm((self.embed_tokens or model.model.embed_tokens)(tokens))
        normed = first.hidden_norm(hidden)
        x = normed if self.flags.get("norm_before_residual") else hidden
        x = x + first.self_attn(torch.cat([embedded, normed], 1)[None], rotation, mask)[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in self.layers[1:]:
            x = layer(x, mask, position_embeddings=rotation)
        logits = torch.full((len(tokens), VOCAB_SIZE), -torch.inf)
        logits[:, self.tokens] = (self.lm_head or model.lm_head)(self.norm(x[0]))
        return logits, self.norm(x[0]) if self.flags.get("norm_output") else x[0]

    def save(self, folder, speculators=False, **config):
        """As that library does, or else as EAGLE does."""
        tensors, layer = {name: each.clone() for name, each in self.state_dict().items()}, self.config.to_dict()
        if self.window:
            layer |= {"sliding_window": self.window, "layer_types": ["sliding_attention"] * len(self.layers)}
        if len(self.tokens) < VOCAB_SIZE:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.tokens)
        if speculators:
            save_file(tensors, folder / "model.safetensors")
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        else:
            renamed = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
            torch.save(renamed, folder / "pytorch_model.bin")
            config |= layer | {"architectures": ["LlamaForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(config | self.flags | {"draft_vocab_size": len(self.tokens)}))
        return folder


def watched(engine, most=3):
    """Makes the engine draft `most` tokens wherever it may. Returns a list that gets (tokens, drafts, their logits)."""
    proposer, seen, steps = eager(engine).scheduler.speculation.proposer, [], []
    stage, propose, rates = proposer._runner.stage, proposer.propose, proposer.acceptance_rates
    logits = stage._logits

    def noting_logits(inputs):
        steps.append((result := logits(inputs)).float().cpu().clone())
        return result

    def noting(counts):
        steps.clear()
        proposed = propose(counts)
        rows = [iter(step) for step in steps]
        for each, drafts in proposed.items():
            seen.append((list(each.tokens), list(drafts), torch.stack([next(step) for step in rows[: len(drafts)]])))
        return proposed

    stage._logits, proposer.propose = noting_logits, noting
    proposer.acceptance_rates = lambda each: (0.9 for _ in zip(range(most), rates(each), strict=False))
    return seen


def assert_drafts_as(head, seen, tolerance=2e-3):
    assert seen
    for tokens, drafts, logits in seen:
        expected, known = head.logits_of_drafts(tokens, drafts), getattr(head, "tokens", slice(VOCAB_SIZE))
        torch.testing.assert_close(logits[:, : len(expected[0, known])], expected[:, known], rtol=0, atol=tolerance)
        assert (expected.max(1).values - expected[range(len(drafts)), drafts]).max() <= tolerance  # they are greedy
