"""Rewrites BERT's vocab.txt, which has a token on each line, in the form of tokenizer.json."""

import json

from tokenloom_worker.text.json_files import added_entry
from tokenloom_worker.text.vocabulary import TokenizerFiles, Vocabulary
from tokenloom_worker.weights.source import read_text

_NAMES = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


def read_wordpiece(files: TokenizerFiles) -> Vocabulary | None:
    """Other tokenizers keep a file of that name too, and split a text differently."""
    settings = files.settings
    if files.kind != "bert" or (text := read_text(files.source, "vocab.txt")) is None:
        return None
    ids = {token: index for index, token in enumerate(text.removesuffix("\n").split("\n"))}
    names = files.names(ids, _NAMES)
    if missing := [_NAMES[key] for key in ("unk_token", "cls_token", "sep_token") if names.get(key) not in ids]:
        raise files.damaged("vocab.txt", f"it lacks {', '.join(missing)}")
    added = files.added_tokens(ids, names)
    ids |= {token.text: token.id for token in added}
    cls, sep = ([names[key], ids[names[key]]] for key in ("cls_token", "sep_token"))
    definition = {
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": names["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "added_tokens": [added_entry(token) for token in added],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", True),
            "strip_accents": settings.flag("strip_accents") if "strip_accents" in settings else None,
            "lowercase": settings.flag("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": cls, "sep": sep},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    special, before = [token.text for token in added if token.special], (ids[names["cls_token"]],)
    return Vocabulary(ids=ids, special=special, names=names, before=before, definition=json.dumps(definition))
