"""Every kind of tokenizer file. The oracles are sentencepiece, tiktoken and transformers."""

import json
import unicodedata

import pytest
import tiktoken
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from tests.support.tokenizers import byte_level
from tests.support.vocabularies import (
    QWEN_PATTERN,
    card_of,
    encode,
    gpt2_files,
    gpt2_ranks,
    hub_files,
    ice_text,
    library,
    text_of,
    tiktoken_file,
    trained,
    write,
)
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import FinishReason, Sampling, TokenEvent, TokenRequest
from tokenloom_router.pipeline.choice import Choice
from tokenloom_router.text.chat.template import ChatTemplate

TEXTS = ["Hello world", " I'LL pay 12345.\n\n\tdef  f():   ", "你好，世界🦙 cafe\u0301", "people sop eop", ""]
LLAMA = {"tokenizer.model": trained()}
PLAIN = library(trained())
SIZE = PLAIN.vocab_size()
INFILLING = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")


def named(tokenizer_class, **settings):
    return {"tokenizer_config": {"tokenizer_class": tokenizer_class, **settings}}


@pytest.mark.parametrize(
    ("files", "before", "after"),
    [
        ({}, [1], []),
        (named("LlamaTokenizer", add_bos_token=False, add_eos_token=True), [], [2]),
        (named("LlamaTokenizer", bos_token="", eos_token=""), [1], []),
        (named("BaichuanTokenizer"), [], []),
        ({"config": {"model_type": "baichuan"}}, [], []),
        (named("BaiChuanTokenizer", add_bos_token=True), [1], []),
        (named("InternLMTokenizer"), [1], []),
        (named("ChatGLMTokenizer"), [SIZE + 1, SIZE + 3], []),
    ],
)
def test_a_sentencepiece_prompt_gets_the_markers_of_its_family(tmp_path, files, before, after):
    text = text_of(write(tmp_path / "qwen-chatglm", LLAMA, **files))
    for prompt in TEXTS:
        assert encode(text, prompt) == before + PLAIN.encode(prompt) + after
        assert encode(text, prompt, False) == PLAIN.encode(prompt)
        assert text.tokenizer.decode(encode(text, prompt), True) == prompt


def test_a_real_sentencepiece_model_encodes_and_decodes_as_in_its_library(tmp_path):
    model = hub_files("google-t5/t5-small", "spiece.model")["spiece.model"]
    oracle = library(model)
    text = text_of(write(tmp_path, {"tokenizer.model": model}, tokenizer_config={"add_bos_token": False}))
    assert [encode(text, prompt) for prompt in TEXTS] == oracle.encode(TEXTS)

    @given(st.lists(st.integers(4, oracle.vocab_size() - 1)))
    def check(tokens):
        assert text.tokenizer.decode(tokens, True) == oracle.decode(tokens)

    check()


@pytest.mark.parametrize("settings", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_special_and_added_tokens_of_a_llama_tokenizer_are_as_in_transformers(tmp_path, settings):
    added = {str(SIZE): {"content": "<tool>", "special": False}, str(SIZE + 1): {"content": "<pad>", "special": True}}
    write(tmp_path, LLAMA, **named("LlamaTokenizer", added_tokens_decoder=added, add_bos_token=True, **settings))
    oracle, text = transformers.LlamaTokenizer.from_pretrained(tmp_path), text_of(tmp_path)
    for prompt in ("Hello</s><s>world", "<s>Hello<tool>world<pad>"):
        assert encode(text, prompt) == oracle.encode(prompt)
    assert [text.tokenizer.token_bytes(token) for token in (1, SIZE, SIZE + 1, SIZE + 2)] == [b"", b"<tool>", b"", b""]


def test_an_added_token_may_take_white_space_along_or_need_a_word_of_its_own(tmp_path):
    added = {"500": {"content": "<x>", "lstrip": True, "rstrip": True}, "501": {"content": "top", "single_word": True}}
    text = text_of(write(tmp_path, LLAMA, tokenizer_config={"added_tokens_decoder": added}, added_tokens={"<y>": 502}))
    expected = [*PLAIN.encode("a"), 500, *PLAIN.encode("stop "), 501, 502]
    assert encode(text, "a \n<x>  stop top<y>", False) == expected


@pytest.mark.parametrize(("settings", "offset"), [({"num_image_tokens": 0}, 0), ({}, 20000)])
def test_chatglm1_spells_white_space_as_pieces_and_appends_its_markers(tmp_path, settings, offset):
    oracle = library(ice_text())
    text = text_of(write(tmp_path, {"ice_text.model": ice_text()}, **named("ChatGLMTokenizer", **settings)))
    prompt = "Hello\n\tworld   你好" + " " * 83 + "a b"
    pieces = oracle.encode("Hello<n><|tab|>world<|blank_3|>你好<|blank_80|><|blank_3|>a b")
    expected = [offset + piece for piece in (*pieces, oracle["[gMASK]"], oracle["<sop>"])]
    assert encode(text, prompt) == expected
    assert text.tokenizer.decode([*expected, 0], True) == prompt
    assert text.tokenizer.decode(expected, False).endswith("a b[gMASK]<sop>")


def test_only_chatglm3_has_role_markers_and_sop_is_a_marker_only_after_gmask(tmp_path):
    prompt = "[gMASK]sop<|user|>sop eop"
    two = write(tmp_path / "chatglm3", LLAMA | {"tokenization_chatglm.py": b"sop"}, **named("ChatGLMTokenizer"))
    assert encode(text_of(two), prompt, False) == PLAIN.encode(prompt)
    assert text_of(two).tokenizer.decode([SIZE + 3, SIZE + 6], False) == "sop"
    listed = {str(SIZE + 3): {"content": "sop"}, str(SIZE + 7): {"content": "<|assistant|>"}}
    three = write(tmp_path / "chatglm2", LLAMA, **named("ChatGLMTokenizer", added_tokens_decoder=listed))
    assert encode(text_of(three), prompt, False) == [SIZE + 1, SIZE + 3, SIZE + 6, *PLAIN.encode("sop eop")]


def test_internlm2_renames_pieces_of_its_vocabulary(tmp_path):
    model = trained(("[UNUSED_TOKEN_145]",), space=False)
    oracle, added = library(model), {"3": {"content": "<|im_end|>", "special": True}}
    text = text_of(
        write(tmp_path, {"tokenizer.model": model}, **named("InternLM2Tokenizer", added_tokens_decoder=added))
    )
    expected = [1, *oracle.encode(" Hello"), oracle["[UNUSED_TOKEN_145]"], *oracle.encode("world")]
    assert encode(text, " Hello<|im_end|>world") == expected
    assert text.tokenizer.decode(expected, True) == " Helloworld"


def test_qwen1_encodes_as_tiktoken_does(tmp_path):
    ranks = gpt2_ranks()
    offsets = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "<|extra_0|>": 3, "<|extra_204|>": 207}
    special = {name: len(ranks) + offset for name, offset in offsets.items()}
    oracle = tiktoken.Encoding("qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    text = text_of(write(tmp_path, {"qwen.tiktoken": tiktoken_file(ranks)}))

    @given(st.lists(st.sampled_from([*TEXTS, *special]) | st.text("aelnst 01\n.")).map("".join))
    def check(prompt):
        normal = unicodedata.normalize("NFC", prompt)
        assert encode(text, prompt) == oracle.encode(normal, allowed_special="all")
        assert text.tokenizer.decode([*encode(text, prompt), len(ranks) + 208], False) == normal

    check()


@pytest.mark.parametrize(
    ("vocabulary", "oracle", "files"),
    [
        ("openai-community/gpt2", "GPT2Tokenizer", {}),
        ("openai-community/gpt2", "GPT2Tokenizer", named("GPT2Tokenizer", add_prefix_space=True)),
        ("openai-community/gpt2", "Qwen2Tokenizer", {"config": {"model_type": "qwen2"}}),
        (
            "openai-community/gpt2",
            "GPT2Tokenizer",
            named("MossTokenizer", additional_special_tokens=["<eom>"]) | {"added_tokens": {"<eom>": 50257}},
        ),
        (
            "FacebookAI/roberta-base",  # from which OPT has its vocabulary
            "GPT2Tokenizer",
            named("GPT2Tokenizer", add_bos_token=True, bos_token="</s>", eos_token="</s>", unk_token="</s>")
            | {"config": {"model_type": "opt"}},
        ),
    ],
    ids=["gpt2", "prefix-space", "qwen2", "moss", "opt"],
)
def test_vocab_and_merges_encode_as_in_transformers(tmp_path, vocabulary, oracle, files):
    write(tmp_path, hub_files(vocabulary, "vocab.json", "merges.txt"), **files)
    oracle, text = getattr(transformers, oracle).from_pretrained(tmp_path), text_of(tmp_path)
    for prompt in (*TEXTS, f"a{oracle.eos_token}b<eom>"):
        assert encode(text, prompt) == oracle.encode(prompt)
        assert text.tokenizer.decode(oracle.encode(prompt), True) == oracle.decode(oracle.encode(prompt), True)


def test_an_added_token_keeps_its_id_across_a_gap(tmp_path):
    assert encode(text_of(write(tmp_path, gpt2_files(), added_tokens={"<eoh>": 50300})), "Hello<eoh>") == [15496, 50300]


@pytest.mark.parametrize(
    "files",
    [
        lambda: LLAMA,
        lambda: {"tokenizer.model": trained(space=False)},
        lambda: {"ice_text.model": ice_text()},
        lambda: {"qwen.tiktoken": tiktoken_file(gpt2_ranks())},
        gpt2_files,
    ],
    ids=["llama", "internlm", "chatglm1", "qwen1", "gpt2"],
)
def test_every_kind_streams_whole_characters_and_ends_before_a_stop_string(tmp_path, files):
    tokenizer = text_of(write(tmp_path, files())).tokenizer
    prompt, whole = (tokenizer.encode(text, False) for text in ("Hello", "Hello world 🦙\n\t丗   x\n\nUser: more"))
    choice, pieces = Choice(0, TokenRequest(prompt, Sampling(max_tokens=99)), tokenizer, ["\n\nUser"]), []
    for token in whole[len(prompt) :]:
        if not choice.finish_reason:
            choice.add(TokenEvent(0, 0, [token]))
            pieces.append(choice.take_news().text)
    assert ("".join(pieces), choice.finish_reason) == (" world 🦙\n\t丗   x", FinishReason.STOP)


@pytest.mark.parametrize("converted", [False, True], ids=["tokenizer.model", "tokenizer.json"])
def test_code_llama_fills_in_the_middle_and_ends_on_eot(tmp_path, converted):
    model = trained(control=INFILLING)
    write(tmp_path, {"tokenizer.model": model}, **named("CodeLlamaTokenizer"))
    oracle = transformers.CodeLlamaTokenizer.from_pretrained(tmp_path)
    if converted:
        oracle.save_pretrained(tmp_path)
    text, pieces = text_of(tmp_path), library(model)
    prompt = "  def add(\n  <FILL_ME> return first\n"
    assert encode(text, prompt) == oracle.encode(prompt)
    # Meta's code puts no space before the suffix, where transformers 5 does.
    pre, suf, mid = (pieces[marker] for marker in INFILLING[:3])
    suffix = pieces.encode("\nreturn first")[2:]
    assert pieces.id_to_piece(suffix[0])[0] == "r"
    assert encode(text, "def add(<FILL_ME>return first") == [1, pre, *pieces.encode("def add("), suf, *suffix, mid]
    assert encode(text, "<FILL_ME>", False) == [pre, suf, mid]
    assert card_of(tmp_path).eos_token_ids == (2, pieces["▁<EOT>"])
    with pytest.raises(InvalidArgumentError, match="<FILL_ME> 2 times"):
        encode(text, "a<FILL_ME>b<FILL_ME>")


def test_a_model_with_no_rows_for_the_infilling_markers_reads_the_gap_as_text(tmp_path):
    write(tmp_path, LLAMA, added_tokens={marker: token for token, marker in enumerate(INFILLING, SIZE)})
    assert encode(text_of(tmp_path, vocab_size=SIZE), "a<FILL_ME>b") == [1, *PLAIN.encode("a<FILL_ME>b")]


def test_the_tokenizers_end_of_sequence_token_stops_when_the_config_names_another(tmp_path):
    assert card_of(write(tmp_path, LLAMA, config={"eos_token_id": 7})).eos_token_ids == (2, 7)


@pytest.mark.parametrize("generation", [{"eos_token_id": 9}, {"eos_token_id": [8, 9]}, None])
def test_the_generation_configs_end_of_sequence_ids_replace_the_configs_as_in_transformers(tmp_path, generation):
    transformers.LlamaConfig(eos_token_id=7).save_pretrained(tmp_path)
    write(tmp_path, {}, **{"generation_config": generation} if generation else {})
    oracle = (
        transformers.GenerationConfig.from_pretrained(tmp_path)
        if generation
        else transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained(tmp_path))
    ).eos_token_id
    assert list(card_of(tmp_path).eos_token_ids) == (oracle if isinstance(oracle, list) else [oracle])


def test_a_generation_config_with_trailing_commas_and_top_k_off_still_counts(tmp_path):
    written = b'{"note": "a,}\\",]", "eos_token_id": [7, 8,\r\n],\r\n "top_k": -1, "temperature": 0.6,\r\n}'
    card = card_of(write(tmp_path, {"generation_config.json": written}))
    assert (card.eos_token_ids, card.sampling_defaults) == ((7, 8), {"temperature": 0.6, "top_k": 0})
    with pytest.raises(StartupError, match=r"generation_config.json .* is not valid JSON"):
        card_of(write(tmp_path, {"generation_config.json": b'{"top_k": 5'}))


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": {}}], ids=["older config", "newer config"])
def test_the_special_tokens_map_wins_over_an_older_config_as_in_transformers(tmp_path, newer):
    files = named("PreTrainedTokenizerFast", eos_token="<s>", **newer) | {"special_tokens_map": {"eos_token": "</s>"}}
    card = card_of(write(tmp_path, {"tokenizer.json": byte_level().to_str().encode()}, **files))
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (card.eos_token_ids, card.special_tokens["eos_token"]) == ((oracle.eos_token_id,), oracle.eos_token)
    assert oracle.eos_token == ("<s>" if newer else "</s>")


@pytest.mark.parametrize(("single", "after"), [(None, []), ("$A </s>", [1]), ("<s> $A", [])])
def test_add_bos_token_gives_a_prompt_one_bos_whatever_tokenizer_json_adds(tmp_path, single, after):
    inner = byte_level()
    markers = [("<s>", 0), ("</s>", 1)]
    inner.post_processor = processors.TemplateProcessing(single, special_tokens=markers) if single else None
    files = {"tokenizer.json": inner.to_str().encode()}
    text = text_of(write(tmp_path, files, tokenizer_config={"add_bos_token": True, "bos_token": "<s>"}))
    plain = inner.encode("Hi", add_special_tokens=False).ids
    assert (encode(text, "Hi"), encode(text, "Hi", False)) == ([0, *plain, *after], plain)


CODE = {"auto_map": {"AutoTokenizer": ["code.Class", None]}}


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        (LLAMA, CODE, "code of its own, which is never run.* --tokenizer"),
        ({}, CODE, "is code of its own, which is not read.* --tokenizer"),
        ({"tekken.json": b"{}"}, {}, "is tekken.json, which is not read.* --tokenizer"),
        (LLAMA, {"chat_template": [{"name": "rag", "template": "{{ 1 }}"}]}, "none is named default.* --chat-template"),
        (LLAMA, {"chat_template": "chatml"}, "'chatml'; it must be Jinja.* --chat-template"),
    ],
)
def test_a_tokenizer_or_template_that_cannot_be_matched_is_refused_with_what_to_pass(tmp_path, files, settings, reason):
    with pytest.raises(StartupError, match=reason):
        card_of(write(tmp_path, files, **named("NovelTokenizer", **settings)))


@pytest.mark.parametrize("tokenizer_class", ["BaichuanTokenizer", "NovelTokenizer"])
def test_tokenizer_code_that_is_known_or_that_the_operator_vouches_for_is_served(tmp_path, tokenizer_class):
    write(tmp_path, LLAMA, **named(tokenizer_class, **CODE))
    text = text_of(tmp_path, tokenizer=str(tmp_path) if tokenizer_class == "NovelTokenizer" else None)
    assert encode(text, "Hello", False) == PLAIN.encode("Hello")


PAIR = {"vocab.json": b'{"a": 0, "b": 1, "ab": 2}', "merges.txt": b"#version: 0.2\r\na b\r\n"}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tokenizer.model": trained()[:3000]}, "tokenizer.model .* cut short"),
        ({"tokenizer.model": b""}, "tokenizer.model .* no SentencePiece model"),
        ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "tokenizer.model .* no SentencePiece model"),
        ({"tokenizer.model": b"version https://git-lfs.github.com/spec/v1\n"}, "tokenizer.model .* Git LFS pointer"),
        ({"ice_text.model": trained()}, r"ice_text.model .* lacks \[gMASK\]"),
        ({"qwen.tiktoken": b"IQ== 0\nIg"}, "qwen.tiktoken .* line 2"),
        ({"qwen.tiktoken": b"IQ== 0\n"}, "qwen.tiktoken .* some bytes have no token"),
        ({"tokenizer.json": b'{"model": '}, "tokenizer.json .* line 1"),
        ({"tokenizer.json": b"[]"}, "tokenizer.json .* does not describe a tokenizer"),
        ({"vocab.json": PAIR["vocab.json"]}, "merges.txt is missing"),
        (PAIR | {"vocab.json": b'{"a": "0"}'}, "vocab.json .* tokens to ids"),
        (PAIR | {"merges.txt": b"a b\nb a\n"}, "merges.txt .* line 2"),
        (PAIR | {"added_tokens.json": b'{"<x>": 2}'}, "have one id"),
        (PAIR | {"tokenizer_config.json": b'{"add_bos_token": true}'}, "prompts get bos_token"),
        (LLAMA | {"added_tokens.json": b'{"<x>": -1}'}, "added_tokens.json .* '<x>' is -1"),
        (LLAMA | {"added_tokens.json": b'{"<x>": 9999999999}'}, "added_tokens.json .* '<x>' is 9999999999"),
        (LLAMA | {"tokenizer_config.json": b'{"added_tokens_decoder": {"3": "x"}}'}, "entry '3'"),
    ],
)
def test_a_damaged_file_stops_the_worker_and_is_named(tmp_path, files, reason):
    with pytest.raises(StartupError, match=reason):
        card_of(write(tmp_path, files))


def test_a_tokenizer_that_only_its_library_refuses_gives_that_reason_to_each_text_request(tmp_path):
    text = text_of(write(tmp_path, {}, tokenizer={"model": {"type": "Novel", "vocab": {}}}))
    with pytest.raises(InvalidArgumentError, match=r"prompt needs a tokenizer.*cannot be read.*use token ids"):
        encode(text, "Hi")


def test_so_does_one_that_makes_its_library_panic(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"], "continuing_subword_prefix": "####"}
    with pytest.raises(InvalidArgumentError, match=r"prompt needs a tokenizer.*cannot be read"):
        encode(text_of(write(tmp_path, {}, tokenizer={"model": model})), "Hi")


def test_the_tokenizer_option_brings_its_own_kind_and_keeps_the_models_template(tmp_path):
    model = write(tmp_path / "model", gpt2_files(), **named("GPT2Tokenizer", chat_template="{{ messages }}"))
    other = write(tmp_path / "other", LLAMA, config={"model_type": "baichuan"})
    assert encode(text_of(model, tokenizer=str(other)), "Hello") == PLAIN.encode("Hello")
    assert card_of(model, tokenizer=str(other)).chat_template == "{{ messages }}"
    with pytest.raises(StartupError, match=r"has no tokenizer .* --tokenizer"):
        card_of(model, tokenizer=str(tmp_path))
    with pytest.raises(StartupError, match=r"--tokenizer cannot be opened.*neither a folder"):
        card_of(model, tokenizer=str(tmp_path / "absent"))


def test_the_older_spelling_of_no_prefix_space_is_read(tmp_path):
    older = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": False}
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "▁": 2}, "merges": []}
    definition = {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [older]}, "decoder": older}
    assert encode(text_of(write(tmp_path, {"tokenizer.json": json.dumps(definition).encode()})), "a b") == [0, 2, 1]


def test_tokens_that_only_the_settings_add_to_tokenizer_json_are_as_in_transformers(tmp_path):
    tokens = {260: ("IN", True), 263: ("<|im_start|>", True), 270: ("<tool>", False)}  # a piece, a new one, and a gap
    added = {token: {"content": text, "special": special} for token, (text, special) in tokens.items()}
    settings = named("PreTrainedTokenizerFast", added_tokens_decoder=added)
    write(tmp_path, {"tokenizer.json": byte_level().to_str().encode()}, **settings)
    text, oracle = text_of(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = encode(text, prompt := "<|im_start|>ENDING<tool>")
    assert ids == oracle.encode(prompt)
    assert text.tokenizer.decode(ids, True) == oracle.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("own_files", [True, False])
@pytest.mark.parametrize("tools", [None, [{"name": "f"}]])
def test_a_second_template_for_tools_is_chosen_as_in_transformers(tmp_path, own_files, tools):
    templates = {
        "default": "\n{{ messages[0].content }}\n  ",
        "tool_use": "{% macro name(tool) %}<{{ tool.name }}>{% endmacro %}\n{{ name(tools[0]) }}\n\n",
    }
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), chat_template=templates)
    oracle.save_pretrained(tmp_path, save_jinja_files=own_files)
    expected = oracle.apply_chat_template([{"role": "user", "content": "Hi"}], tools=tools, tokenize=False)
    assert ChatTemplate(card_of(tmp_path).chat_template, {}).render([Message("user", "Hi")], tools or ()) == expected
