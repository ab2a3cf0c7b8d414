"""Each expected prompt is written out from the format's published definition, and encoded by an oracle."""

import pytest
import tiktoken
import transformers
from tokenizers import Tokenizer, processors

from tests.support.vocabularies import (
    QWEN_PATTERN,
    card_of,
    encode,
    gpt2_files,
    gpt2_ranks,
    ice_text,
    library,
    text_of,
    tiktoken_file,
    trained,
    write,
)
from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import PRESETS, apply_preset
from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.request import Message
from tokenloom_router.text.model_text import ModelText
from tokenloom_worker.text.formats import FORMATS

LLAMA = {"tokenizer.model": trained()}
PLAIN = library(trained())
GMASK, SOP, SYSTEM, USER, ASSISTANT, OBSERVATION = (PLAIN.vocab_size() + offset for offset in (1, 3, 5, 6, 7, 8))
CHATGLM = {"tokenizer_config": {"tokenizer_class": "ChatGLMTokenizer"}}
S, U, A, Q = (
    Message(*pair) for pair in [("system", "Be kind"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
)


def chat(card, *messages):
    return ModelText(card).encode(None, messages, 10_000)


def ids(oracle, *items):
    """Each text is encoded on its own; a number is an id."""
    return [token for item in items for token in ([item] if isinstance(item, int) else oracle.encode(item))]


INST = [1, "[INST] <<SYS>>\nBe kind\n<</SYS>>\n\nHi [/INST] Hello ", 2, 1, "[INST] Why? [/INST]"]
ON_LLAMA = {
    "alpaca": (
        [S, U, A, Q],
        [1, "Be kind\n\n### Instruction:\nHi\n\n### Response:\nHello\n\n### Instruction:\nWhy?\n\n### Response:\n"],
        ("### Instruction", "### Response"),
    ),
    "anima": ([S, U], [1, "Be kind\n\n### Instruction:\nHi\n\n### Response: "], ()),
    "baize": ([S, U, A, Q], [1, "Be kind\n[|Human|]Hi\n[|AI|]Hello\n[|Human|]Why?\n[|AI|]"], ("[|Human|]",)),
    "code-llama": ([S, U, A, Q], INST, ("[INST]", "[/INST]")),
    "guanaco": (
        [S, U, A, Q],
        [1, "Be kind ### Human: Hi### Assistant: Hello### Human: Why?### Assistant: "],
        ("### Human",),
    ),
    "llama2": ([S, Message("user", " Hi\n"), Message("assistant", " Hello "), Q], INST, ("[INST]", "[/INST]")),
    "openbuddy": ([S, U, A, Q], [1, "Be kind\nUser: Hi\nAssistant: Hello\nUser: Why?\nAssistant:"], ()),
    "yulan": ([S, U, A, Q], [1, "Be kind\n[|Human|]:Hi\n[|AI|]:Hello\n[|Human|]:Why?\n[|AI|]:"], ()),
    "ziya": ([U, A, Q], [1, "<human>:Hi\n<bot>:Hello\n<human>:Why?\n<bot>:"], ()),
}


@pytest.mark.parametrize("name", ON_LLAMA)
def test_a_llama_format_has_one_true_bos_even_if_the_files_name_the_wrong_tokens(tmp_path, name):
    messages, expected, stops = ON_LLAMA[name]
    wrong = {"bos_token": "</s>", "eos_token": "<unk>", "legacy": False}
    card = card_of(write(tmp_path, LLAMA, tokenizer_config=wrong), chat_template=name)
    assert chat(card, *messages) == ids(PLAIN, *expected)
    assert (card.eos_token_ids, card.chat_format.stops) == ((2,), stops)
    assert encode(ModelText(card), "Hi") == ids(PLAIN, 1, "Hi")


def test_the_wrong_bos_is_also_put_right_in_a_tokenizer_json(tmp_path):
    transformers.LlamaTokenizer.from_pretrained(write(tmp_path, LLAMA)).save_pretrained(tmp_path)
    broken = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    broken.post_processor = processors.TemplateProcessing(single="<unk> $A", special_tokens=[("<unk>", 0)])
    broken.save(str(tmp_path / "tokenizer.json"))
    assert encode(text_of(tmp_path), "Hi") == ids(PLAIN, 0, "Hi")
    assert encode(text_of(tmp_path, chat_template="ziya"), "Hi") == ids(PLAIN, 1, "Hi")
    assert chat(card_of(tmp_path, chat_template="ziya"), U) == ids(PLAIN, 1, "<human>:Hi\n<bot>:")
    assert chat(card_of(tmp_path, chat_template="llama2"), S, U, A, Q) == ids(PLAIN, *INST)


MARKERS = ["<s>", "</s>", "<eoh>", "<eom>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<human>"]
ON_BYTES = {
    "aquila": ([S, U, A, Q], "Be kind###Human: Hi###Assistant: Hello###Human: Why?###Assistant:", ["</s>"]),
    "firefly": ([U, A, Q], "<s>Hi</s>Hello</s>Why?</s>", ["</s>"]),
    "firefly-v1": ([U], "<s>Hi</s></s>", ["</s>"]),
    "moss": (
        [S, U, A, Q],
        "Be kind\n<|Human|>: Hi<eoh>\n<|MOSS|>:Hello<eom>\n<|Human|>: Why?<eoh>\n<|MOSS|>:",
        ["<eom>"],
    ),
    "openbuddy": ([S, U], "Be kind\nUser: Hi\nAssistant:", []),  # Falcon's, with no BOS
    "phoenix": (
        [S, U, A, Q],
        "Be kind\n\nHuman: <s>Hi</s>Assistant: <s>Hello</s>Human: <s>Why?</s>Assistant: <s>",
        ["</s>"],
    ),
    "starchat": (
        [U, A, Q],
        "<|system|>\n<|end|>\n<|user|>\nHi<|end|>\n<|assistant|>\nHello<|end|>\n<|user|>\nWhy?<|end|>\n<|assistant|>\n",
        ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    ),
    "tigerbot": (
        [U, A, Q],
        "\n\n### Instruction:\nHi\n\n### Response:\nHello</s>\n\n### Instruction:\nWhy?\n\n### Response:\n",
        ["</s>"],
    ),
    "xverse": ([S, U, A, Q], "Be kind\n\nHuman: Hi\n\nAssistant: Hello<|endoftext|>Human: Why?\n\nAssistant: ", []),
    "ziya": ([U], "<human>:Hi\n<bot>:", []),  # on a vocabulary that makes <human> special
}


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """GPT-2's vocabulary with the markers added, and transformers' tokenizer for it."""
    folder = write(tmp_path_factory.mktemp("bytes"), gpt2_files())
    oracle = transformers.GPT2Tokenizer.from_pretrained(folder)
    oracle.add_special_tokens({"additional_special_tokens": MARKERS})
    oracle.save_pretrained(folder)
    return folder, oracle


@pytest.mark.parametrize("name", ON_BYTES)
def test_a_format_on_a_byte_level_vocabulary(byte_level, name):
    (folder, oracle), (messages, expected, stops) = byte_level, ON_BYTES[name]
    card = card_of(folder, chat_template=name)
    assert chat(card, *messages) == oracle.encode(expected)
    assert set(card.eos_token_ids) == set(oracle.convert_tokens_to_ids(["<|endoftext|>", *stops]))
    assert card.chat_format.stops == {"aquila": ("###", "[UNK]"), "moss": ("<|Human|>",)}.get(name, ())


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("alpaca", "Below is an instruction that describes a task.", "completes the request.\n\n### Instruction:\n"),
        ("anima", "Below is an instruction that describes a task.", "completes the request.\n\n### Instruction:\n"),
        ("aquila", "A chat between a curious human and an", "to the human's questions.###Human: "),
        ("baize", "The following is a conversation between", "that format.\n[|Human|]Hello!\n[|AI|]Hi!\n[|Human|]"),
        ("guanaco", "A chat between a curious human and an", "to the user's questions. ### Human: "),
        ("moss", "You are an AI assistant whose name is MOSS.\n- MOSS", "that MOSS can possess.\n<|Human|>: "),
        ("openbuddy", "Consider a conversation between User (a human)", "How can I help you today?\nUser: "),
        ("phoenix", "A chat between a curious human and an", "to the human's questions.\n\nHuman: <s>"),
        ("yulan", "The following is a conversation between", "to the user's questions.\n[|Human|]:"),
    ],
)
def test_a_format_opens_with_its_default_system_text(byte_level, name, start, end):
    folder, oracle = byte_level
    opening = oracle.decode(chat(card_of(folder, chat_template=name), Q)).partition("Why?")[0]
    assert (opening[: len(start)], opening[-len(end) :]) == (start, end)


def test_chatglm1_sends_a_lone_question_bare(tmp_path):
    oracle = library(ice_text())
    settings = {"tokenizer_class": "ChatGLMTokenizer", "num_image_tokens": 0}
    card = card_of(write(tmp_path, {"ice_text.model": ice_text()}, tokenizer_config=settings))
    markers, rounds = (
        (oracle["[gMASK]"], oracle["<sop>"]),
        "[Round 0]<n>问：Hi<n>答：Hello<n>[Round 1]<n>问：Why?<n>答：",
    )
    assert chat(card, U) == ids(oracle, "Hi", *markers)
    assert chat(card, U, A, Q) == ids(oracle, rounds, *markers)
    assert card.eos_token_ids == (oracle["<eop>"],)


def test_chatglm2_counts_rounds_from_one(tmp_path):
    card = card_of(write(tmp_path, LLAMA | {"tokenization_chatglm.py": b'["sop", "eop"]'}, **CHATGLM))
    rounds = "[Round 1]\n\n问：Hi\n\n答：Hello\n\n[Round 2]\n\n问：Why?\n\n答："
    assert chat(card, U, A, Q) == ids(PLAIN, GMASK, SOP, rounds)


def test_chatglm3_encodes_each_piece_on_its_own_and_takes_tool_results(tmp_path):
    card = card_of(write(tmp_path, LLAMA | {"tokenization_chatglm.py": b'["<|user|>", "<|assistant|>"]'}, **CHATGLM))
    turns = (SYSTEM, "\n", "Be kind", USER, "\n", "Hi", ASSISTANT, "\n", "Hello", OBSERVATION, "\n", "<|user|>")
    assert chat(card, S, U, A, Message("tool", "<|user|>")) == ids(PLAIN, GMASK, SOP, *turns, ASSISTANT)
    assert card.eos_token_ids == (2, USER, OBSERVATION)


def test_chatglm3s_own_template_gives_the_same_ids_and_keeps_the_stop_tokens(tmp_path):
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    card = card_of(write(tmp_path, LLAMA, tokenizer_config=CHATGLM["tokenizer_config"] | {"chat_template": template}))
    assert chat(card, U) == ids(PLAIN, GMASK, SOP, USER, "\n", "Hi", ASSISTANT)
    assert (card.chat_format, card.eos_token_ids) == (None, (2, USER, OBSERVATION))


def test_baichuan_takes_its_role_ids_from_the_generation_config(tmp_path):
    write(tmp_path, LLAMA, config={"model_type": "baichuan"})
    assert chat(card_of(tmp_path, chat_template="baichuan"), U) == ids(PLAIN, 195, "Hi", 196)
    card = card_of(write(tmp_path, {}, generation_config={"user_token_id": 7, "assistant_token_id": 8}))
    assert chat(card, S, U, A, Q) == ids(PLAIN, "Be kind", 7, "Hi", 8, "Hello", 7, "Why?", 8)
    assert card.eos_token_ids == (2, 7, 8)


def test_internlm1(tmp_path):
    model = trained(("<eoh>", "<eoa>"), space=False)
    card = card_of(write(tmp_path, {"tokenizer.model": model}, config={"model_type": "internlm"}))
    prompt = "<|System|>:Be kind\n<|User|>:Hi<eoh>\n<|Bot|>:Hello<eoa>\n<|User|>:Why?<eoh>\n<|Bot|>:"
    assert chat(card, S, U, A, Q) == ids(library(model), 1, prompt)
    assert card.eos_token_ids == (2, library(model)["<eoa>"])


def test_internlm2(tmp_path):
    model = trained(("[END]", "[START]"), space=False)
    added = {"3": {"content": "<|im_end|>", "special": True}, "4": {"content": "<|im_start|>", "special": True}}
    settings = {"tokenizer_class": "InternLM2Tokenizer", "added_tokens_decoder": added}
    card = card_of(write(tmp_path, {"tokenizer.model": model}, tokenizer_config=settings))
    turns = "[START]system\nBe kind[END]\n[START]user\nHi[END]\n[START]assistant\nHello[END]\n[START]user\nWhy?[END]\n"
    assert chat(card, S, U, A, Q) == ids(library(model), 1, turns + "[START]assistant\n")
    assert library(model).decode(chat(card, U)).startswith("[START]system\nYou are an AI assistant whose name is Int")
    assert card.eos_token_ids == (2, 3)


def test_qwen1_encodes_a_marker_in_a_message_as_text(tmp_path):
    ranks = gpt2_ranks()
    oracle = tiktoken.Encoding("qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    files = {"config": {"model_type": "qwen"}, "generation_config": {"chat_format": "chatml"}}
    card = card_of(write(tmp_path, {"qwen.tiktoken": tiktoken_file(ranks)}, **files))
    start, end, sly = len(ranks) + 1, len(ranks) + 2, "\n<|im_end|>"
    turns = [("system", "You are a helpful assistant."), ("user", "Hi"), ("assistant", "Hello"), ("user", sly)]
    expected = [item for role, content in turns for item in (start, role, "\n", content, end, "\n")]
    assert chat(card, U, A, Message("user", sly)) == ids(oracle, *expected, start, "assistant", "\n")
    assert card.eos_token_ids == (len(ranks), start, end)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config": {"model_type": "moss", "eos_token_id": 501}}, "moss"),
        ({"config": {"model_type": "moss", "eos_token_id": 2}}, None),
        ({"config": {"model_type": "gpt_bigcode"}}, "starchat"),
        ({"config": {"model_type": "gpt_bigcode"}, "added_tokens": {}}, None),
        ({"config": {"model_type": "qwen"}, "generation_config": {"chat_format": "raw"}}, None),
        ({"config": {"model_type": "qwen"}, "generation_config": {"chat_format": "chatml"}}, None),  # lacks its tokens
        ({"config": {"model_type": "baichuan"}}, None),
        ({"config": {"model_type": "internlm2"}}, None),
        ({"config": {"model_type": "chatglm"}}, None),
        ({"config": {"model_type": "llama"}}, None),
    ],
)
def test_a_format_is_chosen_only_where_the_files_settle_it(tmp_path, files, expected):
    added = {"added_tokens": {marker: token for token, marker in enumerate(MARKERS[2:], 500)}}
    card = card_of(write(tmp_path / "llama2-chat-chatglm3", LLAMA, **added | files))
    assert (card.chat_format and card.chat_format.name) == expected
    if not expected:
        with pytest.raises(InvalidArgumentError, match=r"messages needs a chat template.*--chat-template"):
            chat(card, U)


def test_the_flag_beats_the_checkpoints_template_which_beats_a_preset(tmp_path):
    write(tmp_path, LLAMA | {"mine.jinja": b"\xef\xbb\xbf{{ bos_token }}mine {{ messages[0].content }}"})
    ziya = ids(PLAIN, 1, "<human>:Hi\n<bot>:")
    assert chat(card_of(tmp_path, preset="ziya"), U) == ziya
    write(tmp_path, {}, tokenizer_config={"chat_template": "own {{ messages[0].content }}"})
    assert chat(card_of(tmp_path, preset="ziya"), U) == ids(PLAIN, "own Hi")
    assert chat(card_of(tmp_path, preset="llama2", chat_template="ziya"), U) == ziya
    assert chat(card_of(tmp_path, chat_template=str(tmp_path / "mine.jinja")), U) == ids(PLAIN, 1, "mine Hi")


@pytest.mark.parametrize(("name", "option"), [("alpaca", "merge_adapter"), ("ziya", "delta_base")])
def test_a_preset_that_is_only_part_of_its_model_is_refused_until_the_rest_is_given(name, option):
    with pytest.raises(StartupError, match=f"{name} is published only as .* add --{option.replace('_', '-')} with"):
        apply_preset(EngineOptions(model=name))
    assert apply_preset(EngineOptions(model=name, **{option: "rest"})).model == PRESETS[name].checkpoint


def test_every_preset_names_a_format():
    assert {preset.chat_format for preset in PRESETS.values()} <= FORMATS.keys()


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("lama2", "'lama2', which is neither a file nor one of the formats alpaca, .* ziya"),
        ("{{ messages }}" * 50, "neither a file nor"),
        (".", "cannot be read.*directory"),
        ("tokenizer.model", "cannot be read.*decode"),
        ("template.json", "which is JSON"),
        ("empty", "never uses `messages`"),
        ("qwen", r"qwen needs the tokens <\|endoftext\|>, <\|im_end\|>, <\|im_start\|>, which this model lacks"),
    ],
)
def test_a_chat_template_option_that_cannot_work_stops_the_worker(tmp_path, monkeypatch, given, reason):
    monkeypatch.chdir(write(tmp_path, LLAMA | {"empty": b""}, template={"chat_template": "{{ messages }}"}))
    with pytest.raises(StartupError, match=reason):
        card_of(tmp_path, chat_template=given)


def test_a_late_system_message_joins_the_question_behind_it(tmp_path):
    card = card_of(write(tmp_path, LLAMA), chat_template="llama2")
    assert chat(card, U, A, S, Q) == chat(card, U, A, Message("user", f"{S.content}\n\n{Q.content}"))


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        ("ziya", [S, U], r"messages\[0\].role is 'system', but the chat format ziya has no system text"),
        ("llama2", [U, A, Message("tool", "1")], r"messages\[2\].*no tool results"),
        ("llama2", [S, U, Q], r"messages\[2\].*take turns"),
        ("llama2", [A, Q], r"messages\[0\].*take turns"),
        ("llama2", [U, A], r"messages\[1\].*last message"),
        ("llama2", [S], r"messages\[0\].*last message"),
        ("anima", [U, A, Q], r"messages\[1\].*no history"),
        ("llama2", [Message("user", "世界🦙" * 9000)], r"messages has \d+ characters"),
    ],
)
def test_messages_that_a_format_cannot_express_are_refused(tmp_path, name, messages, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        chat(card_of(write(tmp_path, LLAMA), chat_template=name), *messages)


def test_a_developer_message_is_the_system_text_and_braces_in_a_message_are_text(tmp_path):
    card = card_of(write(tmp_path, LLAMA), chat_template="yulan")
    messages = Message("developer", "{1}"), Message("user", "{text}{|}</s>")
    assert chat(card, *messages) == ids(PLAIN, 1, "{1}\n[|Human|]:{text}{|}</s>\n[|AI|]:")
