"""Reads tokenizer.model and ice_text.model, with the rules that each family's own tokenizer code adds to them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tokenloom.protocol.text_rules import AddedToken, SentencePieceRules
from tokenloom_worker.text.vocabulary import LLAMA_NAMES, TokenizerFiles, Vocabulary, is_id
from tokenloom_worker.weights.source import read_bytes

_PIECES, _NORMALIZER, _PIECE_TEXT = 1, 3, 1  # field numbers in sentencepiece_model.proto
_CHATGLM1_NAMES = {
    "bos_token": "<sop>",
    "eos_token": "<eop>",
    "end_token": "</s>",
    "mask_token": "[MASK]",
    "gmask_token": "[gMASK]",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
}
_CHATGLM1_STAND_INS = {"\n": "<n>", "\t": "<|tab|>"} | {" " * count: f"<|blank_{count}|>" for count in range(2, 81)}
_CHATGLM2_EXTRA = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
_CHATGLM3_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")


def read_ice_text(files: TokenizerFiles) -> Vocabulary | None:
    """ChatGLM 1 spells white space as pieces, and puts its markers after the text."""
    if (model := read_bytes(files.source, "ice_text.model")) is None:
        return None
    offset = files.settings.values.get("num_image_tokens", 20000)
    if not is_id(offset):
        raise files.settings.error("num_image_tokens", "a whole number from 0 up")
    ids = {piece: token for token, piece in enumerate(_pieces(files, "ice_text.model", model), offset)}
    if missing := [token for token in ("[gMASK]", "<sop>", "<eop>", "<n>", "<|tab|>") if token not in ids]:
        raise files.damaged("ice_text.model", f"it lacks {', '.join(missing)}, as the earliest revisions do")
    names = files.names(ids, _CHATGLM1_NAMES)
    rules = SentencePieceRules(
        model=model,
        added=files.added_tokens(ids, names),
        after=(ids["[gMASK]"], ids["<sop>"]),
        id_offset=offset,
        stand_ins=_CHATGLM1_STAND_INS,
    )
    return _vocabulary(rules, ids, names)


def read_tokenizer_model(files: TokenizerFiles) -> Vocabulary | None:
    if (model := read_bytes(files.source, "tokenizer.model")) is None:
        return None
    pieces = _pieces(files, "tokenizer.model", model)
    ids = {piece: token for token, piece in enumerate(pieces)}
    names = files.names(ids, LLAMA_NAMES)
    added = files.added_tokens(ids, names)
    if files.kind == "chatglm":
        return _chatglm(files, SentencePieceRules(model=model, added=added), ids, names)
    ids |= {token.text: token.id for token in added}
    rules = SentencePieceRules(
        model=model,
        added=added,
        before=files.marker("bos_token", files.kind != "baichuan", ids, names),
        after=files.marker("eos_token", False, ids, names),
        space_at_start=files.settings.flag("add_prefix_space", True),
        space_after_added=files.settings.flag("legacy", True),
    )
    return _vocabulary(rules, ids, names)


def chatglm_generation(files: TokenizerFiles) -> int | None:
    """2 or 3. Their config.json and vocabulary are alike; only 3 mentions roles. Its code is read, never run."""
    if "<|assistant|>" in json.dumps(files.settings.values) or files.chat_format == "chatglm3":
        return 3
    code = read_bytes(files.source, "tokenization_chatglm.py")
    return None if code is None else 3 if b"<|assistant|>" in code else 2


def _chatglm(
    files: TokenizerFiles, rules: SentencePieceRules, ids: Mapping[str, int], names: Mapping[str, str]
) -> Vocabulary:
    """ChatGLM 2 and 3 number their markers after the pieces. `sop` and `eop` are also parts of words."""
    roles = _CHATGLM3_ROLES if chatglm_generation(files) == 3 else ()
    extra = {
        text: AddedToken(id=token, text=text, matched=text in roles)
        for token, text in enumerate((*_CHATGLM2_EXTRA, *roles), len(ids))
    }
    if roles:  # ChatGLM3's own chat template opens with "[gMASK]sop"
        extra["[gMASK]"] = replace(extra["[gMASK]"], matched=True)
        extra["sop"] = replace(extra["sop"], matched=True, only_after="[gMASK]")
    added = [*(token for token in rules.added if token.text not in extra), *extra.values()]
    return _vocabulary(replace(rules, added=added, before=(extra["[gMASK]"].id, extra["sop"].id)), ids, names)


def _vocabulary(rules: SentencePieceRules, ids: Mapping[str, int], names: Mapping[str, str]) -> Vocabulary:
    return Vocabulary(
        ids={**ids, **{token.text: token.id for token in rules.added}},
        special=[token.text for token in rules.added if token.special and token.matched and not token.only_after],
        names=names,
        before=rules.before,
        sentencepiece=rules,
    )


def _pieces(files: TokenizerFiles, file: str, model: bytes) -> Sequence[str]:
    try:
        return read_pieces(model)
    except (LookupError, ValueError):
        raise files.damaged(file, "it is cut short, or is no SentencePiece model") from None


def read_pieces(model: bytes) -> Sequence[str]:
    """By hand, since a worker starts without the sentencepiece and protobuf libraries."""
    fields = list(_fields(model))
    pieces = [dict(_fields(value))[_PIECE_TEXT].decode() for number, value in fields if number == _PIECES]
    if not pieces or _NORMALIZER not in dict(fields):  # which comes after the pieces
        raise ValueError("it has no pieces, or ends with them")
    return pieces


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            end = _varint(message, at)[1]
        elif key & 7 == 2:
            size, at = _varint(message, at)
            end = at + size
        else:
            end = at + {1: 8, 5: 4}[key & 7]
        if end > len(message):
            raise ValueError("a field runs past the end")
        yield key >> 3, message[at:end]
        at = end


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 0x7F) << 7 * index
        if message[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number is too long")
