import pytest
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models

from tests.support.tokenizers import BOS, CHAT_TEMPLATE, EOS, byte_level, sentencepiece
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import FinishReason, Sampling, TokenEvent, TokenRequest
from tokenloom_router.pipeline.choice import Choice
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.parsers.stop_strings import StopScanner
from tokenloom_router.text.tokenizers.json_tokenizer import JsonTokenizer
from tokenloom_router.text.tokenizers.prompt_size import check_size

BYTES = byte_level()
both_kinds = pytest.mark.parametrize("library", [BYTES, sentencepiece()], ids=["byte-level", "sentencepiece"])


def ids(library, text):
    """As in the middle of a text."""
    lead = library.encode("a", add_special_tokens=False).ids
    return library.encode("a" + text, add_special_tokens=False).ids[len(lead) :]


def stream(library, tokens, prompt=(BOS,), stops=(), tokenizer=None, **sampling):
    """The deltas of a choice whose worker sends `tokens` one by one, the last at the token limit."""
    request = TokenRequest(prompt, Sampling(max_tokens=len(tokens), **sampling))
    choice, deltas = Choice(0, request, tokenizer or JsonTokenizer(library.to_str()), stops), []
    for count, token in enumerate(tokens, 1):
        if not choice.finish_reason:
            choice.add(TokenEvent(0, 0, [token], finish_reason=FinishReason.LENGTH if count == len(tokens) else None))
            deltas.append(choice.take_news())
    return deltas


def text(deltas):
    return "".join(delta.text for delta in deltas)


@both_kinds
def test_a_character_split_across_tokens_arrives_whole_and_once(library):
    pieces = [delta.text for delta in stream(library, ids(library, "A 世a🦙"))]
    assert pieces == ["A", " ", "", "", "世", "a", "", "", "", "🦙"]


@both_kinds
def test_only_bytes_that_never_complete_become_a_replacement_character(library):
    assert text(stream(library, ids(library, "世🦙")[:-1])) == "世\ufffd"
    assert text(stream(library, ids(library, "世")[:2] + ids(library, "世a"))) == "\ufffd世a"


@both_kinds
def test_a_prompt_that_ends_inside_a_character_does_not_leak_into_the_answer(library):
    whole = ids(library, "Hello 🦙")
    assert text(stream(library, whole[-2:] + ids(library, "!"), prompt=whole[:-2])) == "🦙!"
    assert text(stream(library, ids(library, "!"), prompt=whole[:-2])) == "!"


def test_a_sentencepiece_word_keeps_its_leading_space():
    library = sentencepiece()
    hello, world = library.token_to_id("▁Hello"), library.token_to_id("▁world")
    assert text(stream(library, [world, hello], prompt=[BOS, hello])) == " world Hello"


def test_padding_ids_and_special_tokens_add_no_text():
    assert text(stream(BYTES, [*ids(BYTES, "x"), 299, EOS, *ids(BYTES, "y")])) == "xy"


def test_a_stop_token_is_counted_but_adds_no_text():
    tokens = ids(BYTES, "x.")
    deltas = stream(BYTES, tokens, stop_token_ids=frozenset(tokens[1:]))
    assert (text(deltas), [delta.token_ids[0] for delta in deltas]) == ("x", tokens)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"])
def test_streamed_text_equals_the_librarys_decoding_of_any_tokens(model):
    library = Library.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer, size = JsonTokenizer(library.to_str()), library.get_vocab_size()

    # The first ids are single bytes, and the last are added tokens.
    @given(st.lists(st.integers(0, 300) | st.integers(0, size) | st.integers(size - 30, size + 30), min_size=1))
    def check(tokens):
        assert text(stream(library, tokens, tokenizer=tokenizer)) == library.decode(tokens)

    check()


@pytest.mark.parametrize("pieces", [["x", "E", "ND", "y"], ["x", "ENDING", "y"]])
def test_no_piece_of_a_stop_string_is_streamed(pieces):
    deltas = stream(BYTES, [BYTES.token_to_id(piece) for piece in pieces], stops=["ING", "END"])
    assert text(deltas) == "x"
    assert (len(deltas), deltas[-1].finish_reason) == (len(pieces) - 1, FinishReason.STOP)


def test_held_text_that_never_matches_is_released_also_at_the_token_limit():
    deltas = stream(BYTES, [BYTES.token_to_id(piece) for piece in "ENxEN"], stops=["END"])
    assert [delta.text for delta in deltas] == ["", "", "ENx", "", "EN"]
    assert deltas[-1].finish_reason == FinishReason.LENGTH


def test_a_stop_string_does_not_count_before_min_tokens():
    assert text(stream(BYTES, ids(BYTES, "a.b.c.d"), stops=["."], min_tokens=4)) == "a.b.c"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=2, max_size=5), min_size=1, max_size=3))
def test_the_scanner_agrees_with_searching_the_whole_text_after_each_piece(pieces, stops):
    scanner, sent, whole = StopScanner(stops), "", ""
    for piece in pieces:
        sent, whole = sent + scanner.push(piece), whole + piece
        starts = [whole.index(stop) for stop in stops if stop in whole]
        assert scanner.matched == bool(starts)
        if starts:
            assert sent == whole[: min(starts)]
            return
    assert sent + scanner.release() == whole


def test_a_chat_template_renders_as_in_transformers():
    messages = [{"role": "system", "content": "<b> & 世"}, {"role": "user", "content": "Hi"}]
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=BYTES, chat_template=CHAT_TEMPLATE, **special)
    rendered = ChatTemplate(CHAT_TEMPLATE, special).render([Message(**message) for message in messages])
    assert rendered == oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("template", "reason"),
    [(CHAT_TEMPLATE, "no tools here"), ("{% if %}", "Expected"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_fails_gives_its_reason(template, reason):
    with pytest.raises(InvalidArgumentError, match=f"messages.*{reason}"):
        ChatTemplate(template, {}).render([Message("tool", "x")])


def test_a_template_has_namespaces_and_dicts_but_no_private_names_and_no_classes():
    def render(source):
        return ChatTemplate(source, {}).render([])

    source = "{% set n = namespace(self=1) %}{% set n.b = dict(dict.fromkeys('c'), d=n.self) %}{{ n.b }}"
    assert render(source) == "{'c': None, 'd': 1}"
    for source in ("{{ namespace(_a=1) }}", "{% set n = namespace() %}{% set n._a = 1 %}", "{{ dict.clear({}) }}"):
        with pytest.raises(InvalidArgumentError, match="chat template refused"):
            render(source)


def test_truncation_and_padding_saved_with_a_tokenizer_are_not_applied():
    library = byte_level()
    library.enable_truncation(4)
    library.enable_padding(length=20)
    assert JsonTokenizer(library.to_str()).encode("abcdefgh", True) == BYTES.encode("abcdefgh").ids


def test_input_on_which_the_library_fails_or_panics_is_refused():
    library = Library(models.WordLevel({"a": 0}, "[UNK]"))
    library.decoder = decoders.Strip("a", 0, 2)  # panics on a token that is shorter than that
    tokenizer = JsonTokenizer(library.to_str())
    for call in (lambda: tokenizer.encode("b", False), lambda: tokenizer.decode([0], False)):
        with pytest.raises(InvalidArgumentError, match="the model's tokenizer fails on"):
            call()
    with pytest.raises(InvalidArgumentError, match="fails on token 0"):
        tokenizer.token_bytes(0)


def test_a_text_far_past_the_limit_is_recognised_without_encoding_it_all():
    tokenizer, encoded = JsonTokenizer(BYTES.to_str()), []
    # Exactly at the limit, with cuts inside tokens.
    check_size("prompt", "ENDING" * 10_000, 10_000, lambda text: tokenizer.encode(text, False))
    with pytest.raises(InvalidArgumentError, match="more than 10000 tokens"):
        check_size("prompt", "世" * 10**6, 10_000, lambda text: encoded.append(text) or tokenizer.encode(text, False))
    assert sum(map(len, encoded)) < 10_000
