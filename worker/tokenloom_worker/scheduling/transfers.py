"""Which sequences get their blocks from another worker, and which give theirs to one."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from tokenloom.protocol.tokens import Sampling
from tokenloom_worker.kv_cache.connectors.remote import STATE, Export, Import, Span, TransferTotals
from tokenloom_worker.kv_cache.manager import KVCacheManager
from tokenloom_worker.scheduling.sequence import Sequence


class RemoteTransfers:
    def __init__(self, cache: KVCacheManager, block_size: int) -> None:
        self.imports: dict[Sequence, Import] = {}  # each holds its batch slot and its blocks, and computes nothing
        self.exports: dict[int, Export] = {}  # by the request's key; one may outlast its request
        self.totals = TransferTotals()
        self.pull: Callable[[Import], None] | None = None  # starts one; None if this worker does not call others
        self._cache, self._block_size = cache, block_size

    def start_of(self, sequence: Sequence, cached: int) -> int:
        """The first token to compute here. The last one always is, so the sender draws nothing that counts."""
        if not (self.pull and sequence.remote and (source := sequence.remote.source)):
            return cached
        until = sequence.reusable - sequence.reusable % self._block_size
        return until if until - cached >= max(source.min_tokens, 1) else cached

    def begin_import(self, sequence: Sequence, span: Span) -> None:
        assert self.pull
        assert sequence.remote
        places = deque((part, self._cache.place_of(sequence.blocks, part)) for part in self._cache.parts(span))
        generated = sequence.tokens[sequence.prompt_length :].tolist()
        request = replace(
            sequence.remote,
            choices={sequence.choice: generated},
            sampling=Sampling(max_tokens=len(generated) + 1, stop_token_ids=sequence.sampling.stop_token_ids),
            grammar="",
            turn=0,
        )
        self.imports[sequence], sequence.receiving = Import(request, span, places), True
        self.pull(self.imports[sequence])

    def end_imports(self) -> list[Sequence]:
        """Those that are whole may now run. Returns those that have failed, which must start anew."""
        failed = []
        for sequence, transfer in list(self.imports.items()):
            if not transfer.places:
                self.totals.received_tokens += transfer.span.until - transfer.span.cached
            elif transfer.has_failed:
                self.totals.failures += 1
                failed.append(sequence)
            else:
                continue
            sequence.remote = None
            self.cancel_import(sequence)
        return failed

    def cancel_import(self, sequence: Sequence) -> None:
        if transfer := self.imports.pop(sequence, None):
            sequence.receiving = False
            transfer.close()

    def begin_export(self, key: int, export: Export) -> None:
        export.missing.extend(self._cache.parts(export.span))
        self.exports[key] = export

    def offer(self, sequence: Sequence, computed: int) -> None:
        """Before the cache commits these tokens, which may free a window's blocks: pins the parts that are final."""
        export = self.exports[sequence.key]
        while export.missing and (part := export.missing[0]).entry < computed // self._block_size:
            states = sequence.blocks.states
            if part.group == STATE and not (states and export.span.until in states.kept):
                export.failure = "it had no slot for a snapshot of the state"
                export.notify()
                return
            place = self._cache.place_of(sequence.blocks, part)
            self._cache.pool_of(part.group == STATE).share([place])
            export.pinned.append((export.missing.popleft(), place))

    def end_export(self, key: int) -> None:
        if export := self.exports.pop(key, None):
            for part, place in export.pinned:
                self._cache.pool_of(part.group == STATE).release([place])
