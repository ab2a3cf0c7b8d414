"""Image requests in one engine: against transformers, and against themselves under every kind of scheduling."""

import itertools
import shutil
import threading
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.overlapping import overlap
from tests.support.vision import IMAGE_ID, Oracle, ask, edit_preprocessor, image_request, picture, save_vision
from tokenloom import image_files
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom_worker.inputs.cutter import HELD_IMAGES
from tokenloom_worker.loading.encoder import EncoderMemory, encoder_memory
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.parallel.split import Split

WIDE, TALL, SQUARE = picture(90, 40), picture(13, 47, seed=1), picture(64, 64, seed=2)  # of 7, 4 and 10 tiles
TALK = [*ask(WIDE, TALL), {"role": "assistant", "content": "Noise."}, *ask(SQUARE, content="And this?")]
TILE_BYTES = 9 * 64 * 4
VARIANTS = {
    "idefics3": ("idefics3", {}),
    "idefics3 unsplit": ("idefics3", {"pictures": {"do_image_splitting": False}}),
    "smolvlm tied": ("smolvlm", {"tie_word_embeddings": True, "pictures": {"image_std": [0.2, 0.3, 0.4]}}),
    "llava": ("llava", {}),
    "llava padded": (
        "llava",
        {
            "pictures": {"kind": "Llava", "do_pad": True},
            "vision_feature_layer": [0, -1],
            "text": {"model_type": "mistral"},
        },
    ),
    "llava siglip": (
        "llava",
        {"vision": {"model_type": "siglip_vision_model"}, "text": {"model_type": "qwen2"}}
        | {"vision_feature_select_strategy": "full"},
    ),
}


def error_against(oracle, engine, messages):
    [answer] = run(engine, image_request(engine, messages, prompt_logprobs=0))
    return oracle.worst_error(messages, answer.prompt_logprobs, answer.logprobs)


@pytest.fixture
def copied(idefics, tmp_path):
    return shutil.copytree(idefics.folder, tmp_path / "model")


@pytest.mark.parametrize("name", VARIANTS)
def test_image_and_text_requests_match_transformers(tmp_path, name):
    family, settings = VARIANTS[name]
    oracle = save_vision(tmp_path, family, **settings)
    engine = engine_for(tmp_path, max_batch_tokens=29)
    assert error_against(oracle, engine, TALK) < 1e-3
    assert error_against(oracle, engine, ask()) < 1e-3


def test_llava_loads_under_the_names_and_files_of_earlier_transformers(tmp_path):
    oracle = save_vision(tmp_path, "llava")
    oracle.processor.image_processor.save_pretrained(tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", size=27, crop_size=24)
    (tmp_path / "processor_config.json").unlink()
    (tmp_path / "chat_template.json").write_text("{}")
    edit_json(tmp_path / "chat_template.json", chat_template=(tmp_path / "chat_template.jinja").read_text())
    (tmp_path / "chat_template.jinja").unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template="{{ messages[0].content }}")

    def older(name):
        return name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model.")

    edit_tensors(tmp_path, lambda tensors: {older(name): tensor for name, tensor in tensors.items()})
    assert error_against(oracle, engine_for(tmp_path), TALK) < 1e-3


def test_weights_of_16_bits_stay_close_to_float32(idefics):
    assert error_against(idefics, engine_for(idefics.folder, dtype="float16"), TALK) < 0.05


def test_another_image_hits_only_the_text_before_it_and_the_same_image_hits_all(idefics):
    engine, system = engine_for(idefics.folder), {"role": "system", "content": "Be brief. " * 5}
    first, other = (image_request(engine, [system, *ask(picture(seed=seed))]) for seed in (1, 2))
    assert first.prompt == other.prompt
    [cold], [different], [again] = run(engine, first), run(engine, other), run(engine, first)
    assert different.cached_tokens == first.images[0].tile_starts[0] // 16 * 16 > 0
    assert [different] == run(engine_for(idefics.folder), other) != [cold]
    assert (again, again.cached_tokens) == (cold, (len(first.prompt) - 1) // 16 * 16)


def test_token_ids_alone_get_no_features_and_no_blocks_of_an_image(idefics):
    engine = engine_for(idefics.folder)
    real = image_request(engine, ask(WIDE))
    bare = replace(real, images=())
    [alone] = run(engine_for(idefics.folder), bare)
    with_image, beside = run(engine, real, bare)
    assert beside == alone != with_image
    assert run(engine, bare) == [alone]


def test_a_tile_is_encoded_once_for_each_salt_and_never_within_a_prefix_hit(idefics):
    engine = engine_for(idefics.folder)
    tiles = engine.scheduler.gate.tiles
    run(engine, image_request(engine, ask(WIDE), n=3))
    hits = tiles.hits
    run(engine, image_request(engine, [{"role": "system", "content": "Moved."}, *ask(WIDE)]))
    assert (tiles.encoded, tiles.hits - hits) == (7, 7)
    run(engine, image_request(engine, ask(WIDE), cache_salt="another"))
    assert tiles.encoded == 14

    small = engine_for(idefics.folder, encoder_cache_memory=TILE_BYTES)
    for ending in "AB":
        run(small, image_request(small, ask(WIDE, content="What is in this picture? " + ending)))
    assert (small.scheduler.gate.tiles.size, small.scheduler.gate.tiles.encoded) == (1, 7)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_tokens": 7},
        {"max_batch_tiles": 5, "encoder_cache_memory": 2 * TILE_BYTES, "prefix_cache": False},
        {"max_batch_tokens": 13, "encoder_cache_memory": TILE_BYTES, "overlapped": True},
        {"kv_cache_memory": 42 * 16 * 512},
    ],
    ids=["chunks", "two slots", "one slot and overlapped", "preemption"],
)
def test_scheduling_changes_no_bit_of_an_answer(idefics, monkeypatch, options):
    plain = engine_for(idefics.folder)
    talks = [TALK, ask(TALL), ask(), ask(SQUARE, TALL), ask(WIDE), ask(picture(seed=5)), ask(picture(seed=6))]
    requests = [image_request(plain, talk, 60, n=2, seed=3, prompt_logprobs=1) for talk in talks]
    expected = [answer for each in requests for answer in run(plain, each)]
    options = dict(options)
    if options.pop("overlapped", False):
        overlap(monkeypatch)
    engine = engine_for(idefics.folder, **options)
    assert run(engine, *requests) == expected
    assert bool(engine.scheduler.totals.preemptions) == ("kv_cache_memory" in options)


def test_a_step_encodes_within_its_budget_while_other_requests_start_and_flow(idefics):
    engine = engine_for(idefics.folder, max_batch_tiles=2, max_batch_tokens=256)
    engine.add(0, image_request(engine, TALK, 1))
    engine.add(1, request(random_tokens(5), 4000))
    tiles, counts = engine.scheduler.gate.tiles, [0]
    while 0 not in (keys := [event.key for event in engine.step()]):
        assert keys == [1]
        counts.append(tiles.encoded)
    assert max(after - before for before, after in itertools.pairwise(counts)) == 2
    assert tiles.encoded == 21


def test_streams_flow_while_images_are_decoded_and_only_a_few_are_held(idefics, monkeypatch):
    gate, decode, decoded = threading.Event(), image_files.decode_image, []
    engine = engine_for(idefics.folder, max_batch_tokens=4096)
    cutter = engine.scheduler.gate.tiles.source
    monkeypatch.setattr(cutter, "_decode", lambda *given: gate.wait() and (decoded.append(1) or decode(*given)))
    for key in range(12):
        engine.add(key, image_request(engine, ask(picture(seed=key)), 1))
    engine.add(12, request(random_tokens(5), 3))
    try:
        assert [event.key for _ in range(6) for event in engine.step()] == [12] * 3
    finally:
        gate.set()
    cutter._thread.submit(int).result()
    assert len(decoded) == HELD_IMAGES
    assert sorted(event.key for events in iter(engine.step, None) for event in events) == list(range(12))
    assert len(decoded) == 12


def test_an_image_that_a_worker_cannot_use_ends_its_own_request_alone(idefics):
    engine = engine_for(idefics.folder)
    good = image_request(engine, ask(WIDE))
    [image], [expected] = good.images, run(engine_for(idefics.folder), good)
    broken, misfit = (replace(good, images=[replace(image, data=data, digest=data)]) for data in (WIDE[:200], TALL))
    first, second, third = run(engine, broken, misfit, good)
    assert ("damaged" in first.error, "has 4 tiles" in second.error, third) == (True, True, expected)
    for wrong in ({"tile_starts": [3, 5]}, {"tile_starts": [len(good.prompt) - 8]}, {"pixels": 1 << 25}):
        with pytest.raises(InvalidArgumentError):
            engine.add(0, replace(good, images=[replace(image, **wrong)]))


def test_a_tile_whose_step_failed_is_encoded_again(idefics, monkeypatch):
    engine = engine_for(idefics.folder)
    each = image_request(engine, ask(TALL))
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner.stage.encoder, "encode", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in run(engine, each)[0].error
    assert run(engine, each) == run(engine_for(idefics.folder), each)


def test_the_fingerprint_covers_the_tower_and_the_preprocessing_but_not_the_limits(copied):
    prints = [engine_for(copied).card.fingerprint]
    assert engine_for(copied, limit_images_per_request=1, max_image_pixels=999).card.fingerprint == prints[0]
    edit_preprocessor(copied, image_mean=[0.4, 0.5, 0.5])
    prints.append(engine_for(copied).card.fingerprint)
    name = "model.vision_model.post_layernorm.bias"
    edit_tensors(copied, lambda tensors: tensors | {name: tensors[name] + 1})
    assert len({*prints, engine_for(copied).card.fingerprint}) == 3


def test_a_missing_tower_weight_is_named_and_a_limit_of_0_needs_no_tower(idefics, copied):
    edit_tensors(copied, lambda tensors: {name: each for name, each in tensors.items() if "connector" not in name})
    with pytest.raises(StartupError, match=r"vision tower .* connector.modality_projection.proj.weight is missing"):
        engine_for(copied)
    engine = engine_for(copied, limit_images_per_request=0)
    assert engine.card.max_images == 0
    assert error_against(idefics, engine, ask()) < 1e-3


def test_memory_is_known_from_config_files_and_equals_what_is_loaded(idefics, copied):
    (copied / "model.safetensors").unlink()
    options = EngineOptions(str(copied), limit_images_per_request=2)
    model = find_model(options, Split())
    planned = encoder_memory(model, options, torch.bfloat16, Split())
    theirs = idefics.model.model
    assert planned.weights == 2 * sum(
        p.numel() for p in (*theirs.vision_model.parameters(), *theirs.connector.parameters())
    )
    assert encoder_memory(model, options, torch.bfloat16, Split(2, rank=1)) == EncoderMemory()
    settings = {"dtype": "bfloat16", "load_format": "dummy"}
    engine, bare = (engine_for(copied, limit_images_per_request=limit, **settings) for limit in (2, 0))
    assert engine.weight_bytes[0] - bare.weight_bytes[0] == planned.weights
    assert engine.runner.stage.encoder.features.nbytes == planned.cache == 8 * 2 * 10 * 9 * 64 * 2
    with pytest.raises(StartupError, match="one tile takes"):
        engine_for(idefics.folder, encoder_cache_memory=TILE_BYTES - 1)


def test_the_dummy_inputs_decode_an_image_at_the_pixel_limit_and_change_no_answer(idefics, monkeypatch):
    decode, sizes = image_files.decode_image, []
    monkeypatch.setattr(
        image_files, "decode_image", lambda *given: sizes.append((image := decode(*given)).size) or image
    )
    engine = engine_for(idefics.folder, max_image_pixels=10_000, weight_cache=False)
    assert max(sizes) == (100, 100)
    assert error_against(idefics, engine, TALK) < 1e-3


def test_a_model_may_say_the_image_token(idefics):
    engine = engine_for(idefics.folder)
    [answer] = run(engine, image_request(engine, ask(TALL), logit_bias={IMAGE_ID: 100}))
    assert answer.tokens == [IMAGE_ID] * 6


@pytest.mark.slow
def test_smolvlm_matches_transformers():
    name, messages = "HuggingFaceTB/SmolVLM-256M-Instruct", ask(picture(400, 90))
    try:
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    engine = engine_for(name, dtype="float32", max_model_len=1024)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
        image_seq_len=64,
        chat_template=engine.card.chat_template,
    )
    error = error_against(Oracle(name, model, processor), engine, messages)
    print(f"the worst logprob is off by {error:.1e}")
    assert error < 1e-3
