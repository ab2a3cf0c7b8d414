"""Adapters that come, change and break while an engine serves."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import With, lora, prefix_tuning, prompt_tuning, save_adapter, using
from tests.support.checkpoints import edit_json, load_oracle, save_tiny
from tests.support.engines import Answer, assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.plans import assert_as_planned, plan_for
from tests.support.tokenizers import byte_level
from tokenloom.errors import InvalidArgumentError, NotFoundError, StartupError
from tokenloom_worker.adapters import catalog

pytestmark = needs_kernels
ASK = request(random_tokens(70), 10, temperature=0, logprobs=0)
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def saved(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("saved")
    configs = {"a": lora(), "b": lora(), "wide": lora("all-linear", r=64, use_dora=True), "q": lora(["q_proj"])}
    for seed, (name, config) in enumerate(
        (configs | {"prefix": prefix_tuning(40), "prompt": prompt_tuning(40)}).items()
    ):
        save_adapter(folder / name, base, config, seed)
    return folder


@pytest.fixture(scope="module")
def alone(base, saved):
    engine = engine_for(base, adapter_dir=str(saved), threads=1, prefix_cache=False)
    return {name: run(engine, using(engine, name, ASK))[0] for name in [None, *engine.adapters.names()]}


@pytest.fixture
def serving(base, saved, tmp_path):
    shutil.copytree(saved, tmp_path / "all")
    return lambda **options: engine_for(base, adapter_dir=str(tmp_path / "all"), threads=1, **options)


def ask(engine, name):
    return run(engine, using(engine, name, ASK))[0]


def change_tensors(folder, change):
    save_file(change({name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)


def test_no_block_is_shared_between_adapters_and_a_slot_keeps_nothing(serving, alone):
    engine = serving(max_loaded_adapters=1)
    names = [None, "wide", "q", "a", "b", "prefix", "prompt"]
    assert len({str(alone[name]) for name in names}) == len(names)
    for cached in (0, 1):
        answers = [ask(engine, name) for name in names]
        assert answers == [alone[name] for name in names]
        assert [answer.cached_tokens for answer in answers] == [64 * cached] * 5 + [56 * cached] * 2
    assert (engine.adapters.use.reads, engine.adapters.use.loads) == (6, 12)  # the second time from the host


def test_a_running_request_finishes_on_the_weights_that_were_replaced(serving, alone, saved, tmp_path):
    engine = serving(kv_cache_memory=3 << 20)
    old, answers = using(engine, "a", ASK), {1: Answer(), 2: Answer()}
    engine.add(1, old)
    while not answers[1].tokens:
        for event in engine.step():
            answers[1].add(event)
    shutil.copy(saved / "b" / WEIGHTS, tmp_path / "all/a")
    engine.add(2, using(engine, "a", ASK))
    while (events := engine.step()) is not None:
        for event in events:
            answers[event.key].add(event)
    assert (answers[1], answers[2], answers[2].cached_tokens) == (alone["a"], alone["b"], 0)

    other = serving()
    other.add(3, old)
    [event] = next(filter(None, iter(other.step, None)))
    assert (event.stale, event.refused, event.error) == (True, False, "adapter 'a' has been replaced")


def test_streams_go_on_while_an_adapter_is_read(serving, alone, monkeypatch):
    engine, may_end, find_effects = serving(), threading.Event(), catalog.find_effects
    monkeypatch.setattr(catalog, "find_effects", lambda *given: may_end.wait() and find_effects(*given))
    engine.add(1, using(engine, "a", ASK))
    engine.add(2, ASK)
    events = [event for _ in range(20) for event in engine.step()]
    assert {event.key for event in events} == {2}
    assert events[-1].finish_reason
    assert (engine.scheduler.load.waiting, engine.adapters.use.waiting) == (1, {"a"})
    may_end.set()
    assert [token for events in iter(engine.step, None) for each in events for token in each.token_ids] == alone[
        "a"
    ].tokens


def test_both_caches_keep_to_their_sizes(serving, alone):
    engine = serving(adapter_memory=100 << 10, adapter_host_memory=180 << 10)
    names = ["a", "b", "q", "prompt", "prefix"] * 3
    assert run(engine, *(using(engine, name, ASK) for name in names)) == [alone[name] for name in names]
    use = engine.adapters.use
    assert 0 < use.device_bytes <= 100 << 10
    assert 0 < use.host_bytes <= 180 << 10
    assert use.evictions
    with pytest.raises(
        InvalidArgumentError, match=r"'wide' cannot be served: it needs .* --adapter-host-memory is 180"
    ):
        ask(engine, "wide")
    engine = serving(adapter_memory=100 << 10, adapter_host_memory=9 << 20)
    assert "--adapter-memory is 100" in ask(engine, "wide").error
    with pytest.raises(InvalidArgumentError, match="--adapter-memory is 100"):
        engine.adapters.describe("wide")


def test_a_running_adapter_does_not_keep_others_out_of_the_host_cache(serving):
    engine = serving(adapter_host_memory=140 << 10)  # room to read one, but not beside another
    engine.add(1, using(engine, "a", request([5], 400)))
    while not engine.step():
        pass
    engine.step()
    with ThreadPoolExecutor(1) as pool:
        described = pool.submit(engine.adapters.describe, "b")
        try:
            assert described.result(timeout=30).kind == "lora"
        finally:
            engine.abort(1), engine.step()


def test_the_plan_has_what_a_worker_sets_aside(serving, base, saved):
    options = {"adapter_dir": str(saved), "adapter_memory": 3 << 20}
    assert_as_planned(engine_for(base, **options), base, **options)
    assert plan_for(base, **options).ranks[0].adapters == 9 << 20
    assert plan_for(base, "cuda", **options).ranks[0].adapters == 3 << 20
    assert plan_for(base).ranks[0].adapters == 0


@pytest.mark.parametrize("name", ["prefix", "prompt"])
def test_learned_tokens_are_shared_and_pinned_until_a_request_needs_their_blocks(serving, name, tmp_path):
    (tmp_path / "all/alias").symlink_to(name)
    engine = serving(kv_cache_memory=12 * 8192)
    pool, computed, start = engine.scheduler.cache.pool, [], engine.runner.start
    engine.runner.start = lambda plan: computed.append(plan.slices[0].start) or start(plan)
    run(engine, using(engine, name, request([5, 6], 1, cache_salt="one")))
    for seed in range(4):  # enough to evict any block that is only cached
        run(engine, request(random_tokens(150, seed), 1))
    computed.clear()
    run(engine, using(engine, "alias", request([7], 1, cache_salt="another")))
    assert (computed, pool.size, pool.available) == ([32], 12, 10)
    [answer] = run(engine, request(random_tokens(180), 12))
    assert (len(answer.tokens), pool.available) == (12, 12)


@pytest.mark.parametrize("name", ["prefix", "prompt", "wide"])
def test_choices_keep_their_bits_when_they_are_swapped_out_or_resumed(serving, name):
    roomy, tight = serving(), serving(kv_cache_memory=10 * 8192, swap_space=1 << 20)
    asked = using(roomy, name, request(random_tokens(30), 60, n=3, seed=5, logprobs=0, frequency_penalty=0.5))
    expected = run(roomy, asked)
    assert run(tight, asked) == expected
    assert tight.scheduler.totals.preemptions
    [resumed] = run(serving(), replace(asked, choices={2: expected[2].tokens[:25]}))
    assert (resumed.tokens, resumed.logprobs) == (expected[2].tokens[25:], expected[2].logprobs[25:])


def test_a_hub_name_serves_as_an_adapter_and_as_the_model(base, saved, alone, tmp_path):
    repository = tmp_path / "models--some--tuned"
    shutil.copy(base / "config.json", shutil.copytree(saved / "a", repository / "snapshots" / ("c" * 40)))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    cached = {"download_dir": str(tmp_path), "offline": True}
    assert ask(engine_for(base, adapter=("x=some/tuned",), **cached), "x") == alone["a"]
    assert run(engine_for("some/tuned", **cached), ASK) == [alone["a"]]


def test_weights_beside_an_adapter_are_refused_until_the_operator_says_which_is_meant(base, saved, alone, tmp_path):
    folder = shutil.copytree(base, shutil.copytree(saved / "a", tmp_path / "a"), dirs_exist_ok=True)
    edit_json(folder / CONFIG, base_model_name_or_path="/nowhere")
    with pytest.raises(StartupError, match="holds both weights and an adapter; pass --bundled-adapter apply"):
        engine_for(folder)
    assert run(engine_for(folder, bundled_adapter="apply"), ASK) == [alone["a"]]
    assert run(engine_for(folder, bundled_adapter="ignore"), ASK) == [alone[None]]
    assert ask(engine_for(folder, adapter=(f"x={folder}",)), "x") == alone["a"]
    (folder / WEIGHTS).unlink()
    assert run(engine_for(folder), ASK) == [alone[None]]


def test_virtual_tokens_count_towards_the_context(serving):
    engine = serving(max_model_len=100)
    assert engine.adapters.describe("prefix").model.max_model_len == 60
    assert re.fullmatch("80 tokens exceed this worker's context.* is 60 tokens", ask(engine, "prefix").error)


class Code:
    def __reduce__(self):
        return print, ("it ran",)


def setting(**values):
    return lambda folder: edit_json(folder / CONFIG, **values)


def tensors(change):
    return lambda folder: change_tensors(folder, change)


BREAKS = {
    "has no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "it has no adapter_config.json$": lambda folder: (folder / CONFIG).rename(folder / "config.json"),
    "no whole header": lambda folder: (folder / WEIGHTS).write_bytes(b"\xff" * 99),
    "has no weights": lambda folder: (folder / WEIGHTS).unlink(),
    "safetensors is cut short": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    "Git LFS pointer": lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"),
    "is not valid JSON": lambda folder: (folder / CONFIG).write_text('{"r": '),
    "holds more than weights": lambda folder: (
        (folder / WEIGHTS).unlink() or torch.save({Q_A: Code()}, folder / "adapter_model.bin")
    ),
    "holds no tensors": tensors(lambda _: {}),
    "no place for base_model.model.score.weight": tensors(
        lambda own: own | {"base_model.model.score.weight": own[Q_A] + 0}
    ),
    r"layers\.2": tensors(lambda own: {name.replace(".1.", ".2."): each for name, each in own.items()}),
    r"q_proj.lora_A.weight is missing": tensors(lambda own: {name: own[name] for name in own if name != Q_A}),
    r"is \[8, 95\], not \[8, 96\]; is it for another base": tensors(lambda own: own | {Q_A: own[Q_A][:, 1:].clone()}),
    "holds NaN": tensors(lambda own: own | {Q_A: own[Q_A] * torch.nan}),
    "not floats": tensors(lambda own: own | {Q_A: own[Q_A].to(torch.int8)}),
    r"place for \S+q_proj.lora_magnitude_vector": tensors(
        lambda own: own | {Q_A.replace("lora_A.weight", "lora_magnitude_vector"): torch.ones(96)}
    ),
    "lora_magnitude_vector is missing": setting(use_dora=True),
    r"not \[4, 96\]": setting(r=4),
    "lora_alpha in adapter_config.json is 'x'": setting(lora_alpha="x"),
    "rank_pattern in adapter_config.json must map regular expressions": setting(rank_pattern={"(": 8}),
    "alpha_pattern in adapter_config.json takes over 1 s": setting(alpha_pattern={r"(.|.|.)*(?=\d\d)": 8}),
    "peft_type in adapter_config.json is 'IA3'": setting(peft_type="IA3"),
    "task_type in adapter_config.json is 'SEQ_CLS'": setting(task_type="SEQ_CLS"),
    "init_lora_weights in adapter_config.json is 'pissa'": setting(init_lora_weights="pissa"),
    "sets layer_replication, which": setting(layer_replication=[[0, 2]]),
    "sets trainable_token_indices, which": setting(trainable_token_indices=[3]),
    "sets arrow_config, use_qalora, which": setting(arrow_config={"top_k": 3}, use_qalora=True),
    "sets alora_invocation_tokens, which": setting(alora_invocation_tokens=[3]),
    "sets an_option_of_tomorrow, which": setting(an_option_of_tomorrow=2, another_that_is_off=None),
    "tokenizer.json of broken": lambda folder: (folder / "tokenizer.json").write_text("{"),
}


def test_a_broken_adapter_is_refused_with_its_cause_until_it_is_mended(serving, alone, saved, tmp_path, capsys):
    engine, folder = serving(max_lora_rank=32), tmp_path / "all/broken"
    for cause, harm in BREAKS.items():
        harm(shutil.copytree(saved / "a", folder))
        with pytest.raises(InvalidArgumentError, match=f"^adapter 'broken' cannot be served: .*{cause}") as refusal:
            engine.adapters.describe("broken")
        assert str(tmp_path) not in str(refusal.value)
        shutil.rmtree(folder)
    with pytest.raises(InvalidArgumentError, match="its rank is 64, but --max-lora-rank is 32"):
        engine.adapters.describe("wide")
    assert "it ran" not in capsys.readouterr().out
    assert engine.adapters.use.failures == len(BREAKS) + 1
    shutil.copytree(saved / "a", folder)
    assert ask(engine, "broken") == alone["a"]


def test_a_name_cannot_leave_the_folder(serving, saved, tmp_path):
    engine, folder = serving(), tmp_path / "all"
    shutil.copytree(saved / "a", tmp_path / "outside")
    shutil.copytree(saved / "a", folder / ".arriving")
    (folder / "escape").symlink_to(tmp_path / "outside")
    (folder / "latest").symlink_to("b")
    (folder / "loop").symlink_to("loop")
    for name in (
        "../outside",
        str(tmp_path / "outside"),
        "escape",
        ".",
        "..",
        "",
        "a/",
        "a\0",
        ".arriving",
        "loop",
        "x" * 999,
    ):
        with pytest.raises(NotFoundError):
            engine.adapters.describe(name)
    assert engine.adapters.names() == ["a", "b", "latest", "prefix", "prompt", "q", "wide"]
    assert engine.adapters.describe("latest").version.digest == engine.adapters.describe("b").version.digest


def test_an_adapters_own_tokenizer_grows_the_tables_but_never_shrinks_them(serving, base, tmp_path):
    engine, folder, tokenizer = serving(max_added_tokens=20), tmp_path / "all/a", byte_level()
    shutil.copy(base / "tokenizer.json", folder), shutil.copy(base / "tokenizer_config.json", folder)
    assert engine.adapters.describe("a").text_digest == ""
    (folder / "chat_template.jinja").write_text("{{ messages }}!")
    tokenizer.add_tokens(["<one>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    card = engine.adapters.describe("a")
    assert (card.model.vocab_size, card.model.chat_template, bool(card.text_digest)) == (300, "{{ messages }}!", True)
    assert "<one>" in card.model.tokenizer

    (folder / "chat_template.jinja").unlink(), (folder / "tokenizer_config.json").unlink()
    tokenizer.add_tokens([f"<{index}>" for index in range(310 - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))
    card = engine.adapters.describe("a")
    assert (card.model.vocab_size, card.model.chat_template) == (310, engine.card.chat_template)

    def grown(base):
        model = load_oracle(base)
        model.resize_token_embeddings(310, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[300:] = table.weight.data[:300].mean(0)
        return model

    oracle = save_adapter(tmp_path / "same", base, lora(), load=grown)
    shutil.copy(tmp_path / "same" / WEIGHTS, folder)
    change_tensors(folder, lambda own: {name: each for name, each in own.items() if "lora_" in name})
    assert_matches_oracle(With(engine, "a"), oracle, [[5, 309, 300, 7]])
    assert_matches_oracle(engine_for(base, merge_adapter=str(folder)), oracle, [[5, 309, 300, 7]])
    assert run(engine, using(engine, "b", request([309])))[0].error == "a token id is outside 0 to 299"

    tokenizer.add_tokens([f"<more {index}>" for index in range(11)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(InvalidArgumentError, match="it adds 21 tokens, but --max-added-tokens is 20"):
        engine.adapters.describe("a")


def test_an_adapter_as_the_model_finds_its_base_and_outlives_its_files(base, saved, alone, tmp_path):
    folder = shutil.copytree(saved / "a", tmp_path / "a")
    shutil.copy(base / "config.json", folder)  # as some trainers do
    engine = engine_for(folder)
    assert (
        len({engine.card.fingerprint, engine_for(saved / "b").card.fingerprint, engine_for(base).card.fingerprint}) == 3
    )
    edit_json(folder / CONFIG, base_model_name_or_path="/no/such/base")
    assert (run(engine, ASK), engine.card.name, engine.adapters) == ([alone["a"]], str(folder), None)
    with pytest.raises(StartupError, match=r"is an adapter whose base cannot be opened: .*/no/such/base.* --adapter"):
        engine_for(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adapter": ("a=/no/such",)}, "--adapter a: .*/no/such"),
        ({"adapter": ("a={base}",)}, "--adapter a: .* is no adapter"),
        ({"adapter": ("a={saved}/a", "a={saved}/b")}, "--adapter a: another adapter or the model has that name"),
        ({"adapter_dir": "/no/such"}, "--adapter-dir is /no/such, which is not a folder"),
        ({"merge_adapter": "{saved}/prefix"}, "--merge-adapter cannot be used: it is a learned prefix"),
    ],
)
def test_a_mistaken_option_stops_the_start(base, saved, options, cause):
    options = json.loads(json.dumps(options).replace("{base}", str(base)).replace("{saved}", str(saved)))
    with pytest.raises(StartupError, match=cause):
        engine_for(base, **options)


def test_a_worker_without_adapters_refuses_a_request_for_one(serving, base):
    with pytest.raises(InvalidArgumentError, match="this worker has no adapters"):
        engine_for(base).add(1, replace(ASK, adapter=serving().adapters.describe("a").version))
