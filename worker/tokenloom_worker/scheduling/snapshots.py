"""Where in a prompt the state of recurrent layers is worth a snapshot: where a later prompt is likely to part."""

from tokenloom_worker.scheduling.sequence import Sequence

_TAIL = 32  # a prompt whose last 1/32 is rewritten, such as a document with another question, still finds the rest
_CLOSE = 64  # a snapshot that would save less than 1/64 of the prompt over the one before it is left out


def snapshot_marks(sequence: Sequence, cached: int, shared: int, block_size: int) -> set[int]:
    """Block boundaries. Up to `shared` the cache has this prompt's keys, so another parted there."""
    length = sequence.prompt_length
    # A chat template ends each message with a token that also ends an answer. Other chats share the first message.
    # The next turn may rewrite what follows the last one, and an edit replaces the last one.
    stops = sequence.sampling.stop_token_ids
    ends = [end for end, token in enumerate(sequence.tokens[:length], 1) if token in stops]
    # The prompt's end serves the request's other choices, and the same prompt again.
    certain = {each - each % block_size for each in (length - 1, *ends[-1:])}
    likely = (*ends[:1], *ends[-2:-1], shared, sequence.virtual, length - length // _TAIL)
    marks, before = set(), cached
    for position in sorted(certain | {each - each % block_size for each in likely}):
        if position in certain or position - before >= max(2 * block_size, length // _CLOSE):
            marks.add(before := position)
    return marks
