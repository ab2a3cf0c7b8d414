"""Models that embed or rerank, against sentence-transformers."""

import json
import queue
import shutil
import string
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from tests.support.checkpoints import edit_json, edit_tensors, load_oracle, oracle_logprobs
from tests.support.engines import engine_for
from tests.support.instruction_sets import needs_kernels
from tests.support.pooling import (
    FAMILIES,
    LONGEST,
    PAIR_TEMPLATE,
    TEXTS,
    Pooler,
    least_cosine,
    save_embedder,
    save_reranker,
    save_transformer,
)
from tests.support.tokenizers import CHAT_TEMPLATE
from tokenloom.config.engine import EngineOptions
from tokenloom.config.worker import PlanOptions
from tokenloom.errors import InvalidArgumentError, StartupError, TokenloomError
from tokenloom.protocol.pooling import PoolRequest, Task
from tokenloom.protocol.tokens import Load, Sampling, TokenRequest
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.memory.report import report
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.server.metrics import WorkerMetrics
from tokenloom_worker.server.step_loop import StepLoop

QUERY = "Which fox?"
PAIRS = [(QUERY, text) for text in TEXTS]
LEAST_COSINES = [({"dtype": "float32"}, 0.9999), ({}, 0.9995), ({"quantize": "int8"}, 0.995)]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    oracle = save_embedder(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder, oracle


def assert_close(got, wanted):
    np.testing.assert_allclose(got.reshape(wanted.shape), wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_vectors_of_sentence_transformers(tmp_path, family):
    oracle, served = save_embedder(tmp_path, family), Pooler(tmp_path, dtype="float32")
    assert (served.card.task, served.card.pooling.dimensions, served.card.max_model_len) == (Task.EMBED, 64, LONGEST)
    assert_close(served(TEXTS), oracle.encode(TEXTS))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("bert", "xlm-roberta", "mpnet", "qwen3")),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True}),
        ("roberta", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
    ],
)
def test_a_classifier_gives_the_scores_of_a_cross_encoder(tmp_path, family, options):
    served = Pooler(save_reranker(tmp_path, family, **options), dtype="float32")
    assert served.card.task is Task.RERANK
    assert_close(served(TEXTS, query=QUERY), CrossEncoder(str(tmp_path)).predict(PAIRS))


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_reranks_by_its_logits_for_yes_and_no(tmp_path, tied):
    auto = transformers.AutoModelForCausalLM
    base = save_transformer(tmp_path / "base", "qwen3", auto, PAIR_TEMPLATE, tie_word_embeddings=tied)
    stages = [modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(70, 9)]
    oracle = CrossEncoder(modules=stages, prompts={"web": "Judge it."}, default_prompt_name="web")
    oracle.save(str(tmp_path), create_model_card=False)
    assert_close(Pooler(tmp_path, dtype="float32")(TEXTS[:3], query=QUERY), oracle.predict(PAIRS[:3]))


def test_a_qwen3_reranker_without_those_files_gets_the_layout_of_its_model_card(tmp_path):
    save_transformer(tmp_path, "qwen3", transformers.AutoModelForCausalLM, CHAT_TEMPLATE, max_position_embeddings=500)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=500)
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    yes, no = vocabulary["yes"], vocabulary["no"] = vocabulary.pop("#"), vocabulary.pop("$")
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: Why?\n<Document>: So.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    wanted = oracle_logprobs(load_oracle(tmp_path), [*ids, 0])[-1, [yes, no]].softmax(0)[:1]
    assert_close(Pooler(tmp_path, dtype="float32", task="rerank")(["So."], query="Why?"), wanted.numpy())


@pytest.mark.parametrize(
    ("family", "modes"),
    [("bert", "cls"), ("qwen3", "lasttoken"), ("bert", ("weightedmean", "max", "mean_sqrt_len_tokens", "cls"))],
)
def test_the_files_decide_pooling_and_whether_the_prompt_counts(tmp_path, family, modes):
    prompts = {"prompts": {"query": "query: ", "passage": "P "}, "default_prompt_name": "passage"}
    oracle = save_embedder(tmp_path, family, [modules.Pooling(64, modes, include_prompt=False)], **prompts)
    served = Pooler(tmp_path, dtype="float32")
    for name in (None, "query"):
        assert_close(served(TEXTS, prompt_name=name), oracle.encode(TEXTS, prompt_name=name))


def test_dense_layers_and_norms_follow_the_pooling_and_a_shortened_vector_is_normalized_again(tmp_path):
    after = [modules.Pooling(64), modules.Normalize(), modules.Dense(64, 96), modules.LayerNorm(96)]
    after += [modules.Dense(96, 96, use_residual=True), modules.Dense(96, 40, False, None, use_residual=True)]
    oracle = save_embedder(tmp_path, "gemma3_text", [*after, modules.Normalize()])
    served = Pooler(tmp_path, dtype="float32")
    assert_close(served(TEXTS), oracle.encode(TEXTS))
    assert_close(served(TEXTS, dimensions=7), oracle.encode(TEXTS, truncate_dim=7, normalize_embeddings=True))


def test_older_files_give_the_same_vectors(bert, tmp_path):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    flags = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    wanted = SentenceTransformer(str(tmp_path)).encode(TEXTS)

    def older(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    head = {"cls.predictions.bias": torch.zeros(300), "cls.predictions.transform.LayerNorm.gamma": torch.ones(64)}
    edit_tensors(tmp_path, lambda tensors: {older(name): tensor for name, tensor in tensors.items()} | head)
    assert_close(Pooler(tmp_path, dtype="float32")(TEXTS), wanted)


@pytest.mark.parametrize(
    ("family", "auto"),
    [("modernbert", transformers.AutoModelForMaskedLM), ("qwen3", transformers.AutoModelForCausalLM)],
)
def test_without_those_files_a_model_embeds_as_sentence_transformers_would_have_it(tmp_path, family, auto):
    served = Pooler(save_transformer(tmp_path, family, auto), dtype="float32", task="embed")
    assert_close(served(TEXTS), SentenceTransformer(str(tmp_path)).encode(TEXTS))


@needs_kernels
@pytest.mark.parametrize(("options", "least"), LEAST_COSINES)
def test_a_vector_is_near_the_oracles_and_has_the_same_bits_in_any_batch(bert, options, least):
    folder, oracle = bert
    served, other = Pooler(folder, **options), Pooler(folder, **options, threads=3, max_batch_tokens=50)  # and cached
    alone = np.concatenate([served([text]) for text in TEXTS])
    assert least_cosine(alone, oracle.encode(TEXTS)) >= least
    assert served.card.fingerprint == other.card.fingerprint
    for each in (served, other):
        many, few = each.run(each.request(TEXTS[::-1] * 5, bulk=True), each.request(TEXTS[1:3]))
        assert (many.tobytes(), few.tobytes()) == (alone[::-1].tobytes() * 5, alone[1:3].tobytes())


def test_at_int8_one_huge_weight_does_not_cost_its_row_all_precision(tmp_path):
    """As in all-mpnet-base-v2. Here the huge weights meet a channel that is always 0."""

    def with_outliers(tensors):
        for name in ("weight", "bias"):
            tensors[f"encoder.layer.0.intermediate.dense.{name}"][0] = 0
        tensors["encoder.layer.0.output.dense.weight"][:, 0] = 30
        return tensors

    edit_tensors(save_transformer(tmp_path, "bert", intermediate_size=2000, num_hidden_layers=1), with_outliers)
    wanted = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    assert least_cosine(Pooler(tmp_path, quantize="int8")(TEXTS), wanted) > 0.99  # one group in 16 is coarse


@needs_kernels
def test_a_query_that_comes_during_a_long_step_is_answered_before_its_end(bert):
    served, events = Pooler(bert[0]), []
    query, bulk = served.request(TEXTS[1:2]), served.request(TEXTS * 2, bulk=True)
    wanted, arrivals = served.run(query, bulk), iter([None, query])

    def exchange(ended):
        events.extend(ended)
        if request := next(arrivals, None):
            served.engine.add(0, request)

    served.engine.add(1, bulk)
    served.engine.step(exchange)
    assert [(event.key, event.pooled) for event in events] == [(0, wanted[0].tobytes()), (1, wanted[1].tobytes())]


def test_a_bad_request_is_refused_and_harms_no_other(bert):
    served = Pooler(bert[0])
    good = served.request(TEXTS[:1])
    for request, problem in [
        (replace(good, lengths=[3, 0]), "not empty"),
        (replace(good, lengths=[4]), "lengths fit"),
        (PoolRequest(bytes(4 * 161), [161]), "161 tokens exceed"),
        (PoolRequest(b"\xff" * 4, [1]), "token id is outside 0 to 299"),
        (replace(good, token_types=b"\0\2\0"), "token type is outside 0 to 1"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem):
            served.engine.add(5, request)
    assert least_cosine(served.run(good)[0], bert[1].encode(TEXTS[:1])) > 0.999


def test_the_step_loop_counts_texts_and_refuses_an_older_routers_request_to_generate(bert):
    served, steps, metrics, events = Pooler(bert[0]), StepLoop(), WorkerMetrics("m"), queue.SimpleQueue()
    metrics.watch_pooling(served.engine)
    steps.start(lambda: served.engine, lambda ended, load: [events.put((event, load)) for event in ended])
    steps.submit(0, TokenRequest([5], Sampling(max_tokens=1)))
    assert "can only embed; if a router sent this, upgrade" in events.get(timeout=60)[0].error
    steps.submit(1, served.request(["a", "bc"]))
    event, load = events.get(timeout=60)
    assert (event.key, len(event.pooled), load) == (1, 2 * 64 * 4, Load())
    counts = {"prompt_tokens": 3 + 4, "pooled_texts": 2, "pooling_steps": 1}
    for name, count in counts.items():
        assert metrics.registry.get_sample_value(f"tokenloom_worker_{name}_total", {"model": served.card.name}) == count


def test_the_fingerprint_follows_all_that_changes_a_vector(bert, tmp_path):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    fingerprints = [Pooler(tmp_path).card.fingerprint, Pooler(tmp_path, max_model_len=50).card.fingerprint]
    edit_json(tmp_path / "1_Pooling/config.json", pooling_mode="cls")
    fingerprints.append(Pooler(tmp_path).card.fingerprint)
    edit_json(tmp_path / "config_sentence_transformers.json", prompts={"query": "Q: "})
    assert len({*fingerprints, Pooler(tmp_path).card.fingerprint}) == 4


def test_a_language_model_with_those_files_still_generates_if_asked_to(tiny, bert, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    shutil.copy(bert[0] / "modules.json", tmp_path)
    assert engine_for(tmp_path, task="generate").card.task is Task.GENERATE


def test_a_bert_with_only_vocab_txt_gets_the_ids_of_its_tokenizer(tmp_path):
    save_reranker(tmp_path, "bert")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", "the", "fox", "uber", *letters]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens) + "\n")
    assert_close(Pooler(tmp_path, dtype="float32")(TEXTS, query=QUERY), CrossEncoder(str(tmp_path)).predict(PAIRS))


def test_the_plan_has_the_weights_that_a_worker_loads_and_cuts_a_context_that_does_not_fit(bert, capsys):
    def plan(memory, **options):
        report(EngineOptions(str(bert[0]), device="cpu", **options), PlanOptions(host_memory=memory, json=True))
        return json.loads(capsys.readouterr().out)

    settings = {"quantize": "int8", "max_batch_tokens": 16, "memory_fraction": 1.0}
    [roomy] = plan(1 << 30, **settings)["ranks"]
    assert [roomy["weights"]] == Pooler(bert[0], **settings).engine.weight_bytes
    assert [plan(roomy["peak"] - less, **settings)["max_model_len"] for less in (0, 1)] == [LONGEST, LONGEST - 1]
    with pytest.raises(TokenloomError, match=r"does not fit: a step of 160 tokens needs .* lower --max-model-len"):
        plan(roomy["peak"] - 1, **settings, max_model_len=LONGEST)


TRANSFORMER, POOLING = {"type": "a.Transformer", "path": ""}, {"type": "a.Pooling", "path": "1_Pooling"}


@pytest.mark.parametrize(
    ("file", "change", "options", "problem"),
    [
        ("modules.json", [TRANSFORMER, {"type": "a.SpladePooling"}], {}, "has a SpladePooling module where none"),
        ("modules.json", [TRANSFORMER, POOLING, {"type": "a.Dense", "path": "../x"}], {}, "has the path '../x'"),
        ("modules.json", [TRANSFORMER, POOLING, {"type": "a.Dense", "path": "x"}], {}, "x/config.json is missing"),
        ("modules.json", [{"type": "a.StaticEmbedding"}], {}, "must begin with a Transformer"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, {}, "pooling_mode in 1_Pooling/config.json is 'median'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, {}, "must be SentenceTransformer or"),
        ("config.json", {"position_embedding_type": "alibi"}, {}, "position_embedding_type .* must be absolute"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, {"task": "rerank"}, "with 2 labels"),
        ("config.json", {}, {"task": "rerank"}, "cannot rerank: that takes a classifier"),
        ("config.json", {}, {"task": "generate"}, "bidirectional attention, so it cannot generate"),
        ("config.json", {}, {"max_model_len": 201}, "has only 200 positions"),
        ("config.json", {}, {"adapter_dir": "."}, "takes no adapters"),
    ],
)
def test_what_would_give_wrong_vectors_is_refused_by_name(bert, tmp_path, file, change, options, problem):
    shutil.copytree(bert[0], tmp_path, dirs_exist_ok=True)
    if isinstance(change, list):
        (tmp_path / file).write_text(json.dumps(change))
    else:
        edit_json(tmp_path / file, **change)
    with pytest.raises(StartupError, match=problem):
        find_model(EngineOptions(str(tmp_path), **options), Split())


REAL_TEXTS = [*TEXTS, "东京是日本的首都", "query: how do I reset my password?", "Four score and seven years ago. " * 90]


@needs_kernels
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
    ],
)
def test_a_published_embedder_is_within_the_bounds(model):
    wanted = SentenceTransformer(model).encode(REAL_TEXTS, batch_size=1)
    for options, least in LEAST_COSINES:
        assert least_cosine(Pooler(model, weight_cache=False, **options)(REAL_TEXTS), wanted) >= least


@pytest.mark.slow
def test_a_published_reranker_is_within_the_bound():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    wanted = CrossEncoder(model).predict([(QUERY, text) for text in REAL_TEXTS], batch_size=1)
    for dtype, bound in (("float32", 1e-3), ("auto", 0.1)):  # the scores span about 20
        assert abs(Pooler(model, dtype=dtype)(REAL_TEXTS, query=QUERY)[:, 0] - wanted).max() <= bound
