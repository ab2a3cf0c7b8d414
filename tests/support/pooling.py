"""Tiny models that embed or rerank, saved by sentence-transformers, and an engine for them that takes text."""

from array import array

import numpy as np
import transformers
from tokenizers import processors

from tests.support.checkpoints import save_tiny
from tests.support.tokenizers import BOS, EOS, byte_level
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.pooling import PoolRequest
from tokenloom_router.text.model_text import ModelText
from tokenloom_router.text.pooling.layout import Framing
from tokenloom_worker.startup.engine import start_any_engine

LONGEST = 160
TEXTS = ["a", "What is the capital of France?", "Der schnelle braune Fuchs springt über 🦊", "A long story. " * 20]
PAIR_TEMPLATE = "{% for message in messages %}<{{ message.role }}>: {{ message.content }}\n{% endfor %}Answer:"
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"max_position_embeddings": 200, "pad_token_id": EOS}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "pad_token_id": 2},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 2},
    "mpnet": {},
    "modernbert": {"num_hidden_layers": 3, "local_attention": 16, "cls_token_id": BOS, "sep_token_id": EOS},
    "qwen3": _GROUPED,
    "gemma3_text": _GROUPED | _WINDOWED | {"use_bidirectional_attention": True, "sliding_window": 24},
}
_FILLER = "!"  # token 2, which no text has. The RoBERTas give a padding token no position.


def save_transformer(folder, family, auto=transformers.AutoModel, chat_template=None, **options):
    """Only the files of transformers. Its tokenizer has BERT's markers and token types."""
    save_tiny(folder, family, auto=auto, **_SHAPE | FAMILIES[family] | options)
    (folder / "tokenizer_config.json").unlink()
    tokenizer, end = byte_level(), "<s>" if family == "mpnet" else "</s>"  # MPNet always pads with token 1
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"<s> $A {end}", pair=f"<s> $A {end} $B:1 {end}:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=_FILLER,
        model_max_length=LONGEST,
        model_input_names=inputs,
        chat_template=chat_template,
    ).save_pretrained(folder)
    return folder


def save_embedder(folder, family, after=None, **options):
    """`after` are the modules that follow the transformer; else mean pooling and Normalize. Returns the oracle."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = modules.Transformer(str(save_transformer(folder / "base", family)))
    after = after or [modules.Pooling(_SHAPE["hidden_size"]), modules.Normalize()]
    oracle = SentenceTransformer(modules=[base, *after], device="cpu", **options)
    oracle.save(str(folder), create_model_card=False)
    return oracle


def save_reranker(folder, family, **options):
    """As transformers saves a classifier with one label."""
    auto = transformers.AutoModelForSequenceClassification
    return save_transformer(folder, family, auto, num_labels=1, pad_token_id=2, **options)


class Pooler:
    """An engine behind the router's tokenizer, in this process."""

    def __init__(self, model, **options):
        self.engine = start_any_engine(EngineOptions(model=str(model), **{"device": "cpu", "threads": 1} | options))
        self.card = self.engine.card
        self._layout = ModelText(self.card).pooling_layout

    def request(self, texts, query=None, prompt_name=None, **fields):
        """Texts that are too long are truncated."""
        rules = self.card.pooling
        prompt = rules.prompts.get(prompt_name or rules.default_prompt_name, "")
        framing = Framing(self.card.max_model_len, prompt, True, query)
        encoded = self._layout.encode(texts, framing)
        ids = array("i", [token for each in encoded for token in each.token_ids]).tobytes()
        lengths, types = [len(each.token_ids) for each in encoded], b"".join(each.token_types for each in encoded)
        return PoolRequest(ids, lengths, types, self._layout.prompt_tokens(framing) if prompt else 0, **fields)

    def run(self, *requests):
        """[texts, dimensions] for each."""
        events = []
        for key, request in enumerate(requests):
            self.engine.add(key, request)
        while self.engine.queue.jobs:
            self.engine.step(events.extend)
        assert [event.error for event in events] == [None] * len(requests)
        pooled = {event.key: np.frombuffer(event.pooled, "<f4") for event in events}
        return [pooled[key].reshape(len(request.lengths), -1) for key, request in enumerate(requests)]

    def __call__(self, texts, **options):
        return self.run(self.request(texts, **options))[0]


def least_cosine(got, wanted):
    return ((got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1)).min()
