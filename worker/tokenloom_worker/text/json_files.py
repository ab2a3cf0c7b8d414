"""Reads tokenizer.json, and rewrites the byte-level vocabularies (vocab.json, qwen.tiktoken) in its form."""

import base64
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenloom.byte_alphabet import BYTE_OF
from tokenloom.protocol.text_rules import AddedToken
from tokenloom_worker.text.vocabulary import TokenizerFiles, Vocabulary, is_id
from tokenloom_worker.weights.gguf.tokenizer import template_processing
from tokenloom_worker.weights.source import read_bytes, read_json, read_text

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
_QWEN_SPECIAL = (_END, "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205)))


def read_tokenizer_json(files: TokenizerFiles) -> Vocabulary | None:
    if (text := read_text(files.source, "tokenizer.json")) is None:
        return None
    try:
        definition = json.loads(text)
        if _mend_metaspace([definition.get("pre_tokenizer"), definition.get("decoder")]):
            text = json.dumps(definition)
        vocab, added = definition["model"]["vocab"], definition.get("added_tokens") or []
        ids = dict(vocab) if isinstance(vocab, dict) else {piece: token for token, (piece, _) in enumerate(vocab)}
        ids |= {entry["content"]: entry["id"] for entry in added}
        if not all(map(is_id, ids.values())):
            raise ValueError("its vocabulary must map tokens to ids")
        before, after = (_marker_ids(definition.get("post_processor"), opening) for opening in (True, False))
    except (ValueError, RecursionError) as error:
        raise files.damaged("tokenizer.json", error) from None
    except (LookupError, TypeError, AttributeError) as error:
        raise files.damaged("tokenizer.json", f"it does not describe a tokenizer ({error!r})") from None
    names, changes = files.names(ids, {}), dict[str, Any]()
    if further := _further_tokens(files.added_tokens(ids, names), added, ids):
        ids |= {token.text: token.id for token in further}
        changes["added_tokens"] = added = [*added, *map(added_entry, further)]
    if files.llama_names and before and (bos := ids.get(names.get("bos_token", ""), before[0])) != before[0]:
        before = (bos,)
        changes["post_processor"] = template_processing(before, ())
    elif not before and names.get("bos_token") and (before := files.marker("bos_token", False, ids, names)):
        changes["post_processor"] = template_processing(before, after)
    text = json.dumps(definition | changes) if changes else text
    special = [entry["content"] for entry in added if entry.get("special")]
    return Vocabulary(ids=ids, special=special, names=names, before=before, definition=text)


def _further_tokens(
    named: Sequence[AddedToken], added: Sequence[Mapping[str, Any]], ids: Mapping[str, int]
) -> list[AddedToken]:
    """Those that only the other files add. The library gives a new one the next id, whatever they say."""
    known, free = {entry["content"] for entry in added}, itertools.count(max(ids.values(), default=-1) + 1)
    further = (token for token in named if token.text not in known)
    return [replace(token, id=ids[token.text] if token.text in ids else next(free)) for token in further]


def _mend_metaspace(node: Any) -> bool:
    """The tokenizers library no longer reads its own older way to say "no prefix space". True if there was one."""
    if isinstance(node, dict) and node.get("type") == "Metaspace":
        older = node.get("add_prefix_space") is False and "prepend_scheme" not in node
        node.update({"prepend_scheme": "never"} if older else {})
        return older
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return sum(map(_mend_metaspace, children)) > 0


def read_vocab_and_merges(files: TokenizerFiles) -> Vocabulary | None:
    """GPT-2's files, which OPT, MOSS and Qwen2 have too."""
    if (ids := read_json(files.source, "vocab.json")) is None:
        return None
    if not ids or not all(map(is_id, ids.values())):
        raise files.damaged("vocab.json", "it must map tokens to ids")
    if (lines := read_text(files.source, "merges.txt")) is None:
        raise files.damaged("vocab.json", "merges.txt is missing")
    merges = []
    for number, line in enumerate(lines.split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        pair = line.split(" ")
        if len(pair) != 2 or any(token not in ids for token in (*pair, "".join(pair))):
            raise files.damaged("merges.txt", f"line {number} is not a pair of tokens that vocab.json joins")
        merges.append(pair)
    if not merges:
        raise files.damaged("merges.txt", "it is empty")
    qwen, opt = files.kind.startswith("qwen"), files.config.values.get("model_type") == "opt"
    keys = ("eos_token", "unk_token") if qwen else ("bos_token", "eos_token", "unk_token")
    names = files.names(ids, dict.fromkeys(keys, "</s>" if opt else _END))
    model = {"vocab": ids, "merges": merges}
    return _byte_level(files, model, files.added_tokens(ids, names), names, qwen, adds_bos=opt)


def read_tiktoken(files: TokenizerFiles) -> Vocabulary | None:
    """Qwen 1's file: a token's bytes in base64 and its rank, on each line. The special tokens follow the last."""
    if (content := read_bytes(files.source, "qwen.tiktoken")) is None:
        return None
    alphabet = {byte: character for character, byte in BYTE_OF.items()}
    ids: dict[str, int] = {}
    for line in filter(None, content.splitlines()):
        try:
            token, rank = line.split()
            if int(rank) != len(ids):
                raise ValueError
            ids[base64.b64decode(token, validate=True).decode("latin-1").translate(alphabet)] = int(rank)
        except ValueError:
            raise files.damaged("qwen.tiktoken", f"line {len(ids) + 1} is not a token and its rank") from None
    if not ids.keys() >= BYTE_OF.keys():
        raise files.damaged("qwen.tiktoken", "some bytes have no token")
    # tiktoken joins the neighbours whose join has the lowest rank, so every way to cut a token in two is a merge.
    cuts = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    special = {text: token for token, text in enumerate(_QWEN_SPECIAL, len(ids))}
    names = files.names(ids | special, {"eos_token": _END})
    added = {text: AddedToken(id=token, text=text) for text, token in special.items()}
    added = {token.text: token for token in files.added_tokens(ids, names)} | added
    model = {"vocab": ids, "merges": merges, "ignore_merges": True}
    return _byte_level(files, model, list(added.values()), names, qwen=True, adds_bos=False)


def _byte_level(
    files: TokenizerFiles,
    model: Mapping[str, Any],
    added: Sequence[AddedToken],
    names: Mapping[str, str],
    qwen: bool,
    adds_bos: bool,
) -> Vocabulary:
    # The library keeps an added token's id only if the model has the token too.
    ids = model["vocab"] | {token.text: token.id for token in added}
    if len(set(ids.values())) < len(ids):
        raise files.damaged("the vocabulary", "two of its tokens, added ones included, have one id")
    before, after = files.marker("bos_token", adds_bos, ids, names), files.marker("eos_token", False, ids, names)
    space = files.settings.flag("add_prefix_space", False)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": space and not qwen, "trim_offsets": False}
    split = {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False}
    steps = [split, to_bytes | {"use_regex": False}] if qwen else [to_bytes | {"use_regex": True}]
    definition = {
        "model": {"type": "BPE", **model, "vocab": ids},
        "added_tokens": [added_entry(token) for token in added],
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": template_processing(before, after),
        "decoder": to_bytes,
    }
    special = [token.text for token in added if token.special]
    return Vocabulary(ids=ids, special=special, names=names, before=before, definition=json.dumps(definition))


def added_entry(token: AddedToken) -> dict[str, Any]:
    flags = {"special": token.special, "lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
    return {"id": token.id, "content": token.text, "normalized": False, **flags}


def _marker_ids(processor: Mapping[str, Any] | None, opening: bool) -> tuple[int, ...]:
    """Those that it puts before a text, or else those after."""
    if not processor:
        return ()
    if "cls" in processor:
        return (processor["cls" if opening else "sep"][1],)
    ids = [token for inner in processor.get("processors", ()) for token in _marker_ids(inner, opening)]
    before_text = True
    for piece in processor.get("single", ()):
        before_text &= "SpecialToken" in piece
        if "SpecialToken" in piece and before_text == opening:
            ids += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return tuple(ids)
