"""What every rank does in a step. Nothing here waits for the device."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenloom_worker.inputs.model_inputs import ModelInputs
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.layer import cache_specs
from tokenloom_worker.models.network import Network
from tokenloom_worker.ops.batch import ForwardBatch, SamplingBatch
from tokenloom_worker.ops.device import Capturable, Device, Replay
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import Links
from tokenloom_worker.runner.adapters import AdapterPool, PoolShape
from tokenloom_worker.runner.batch import (
    Extent,
    Step,
    build_step,
    decode_extent,
    largest_extent,
    prompt_extent,
    view_batch,
)
from tokenloom_worker.runner.block_copies import BlockCopies
from tokenloom_worker.runner.buckets import bucket_sizes, prompt_bucket_sizes
from tokenloom_worker.runner.caches import Caches
from tokenloom_worker.runner.encoder import Encoder
from tokenloom_worker.runner.hidden_states import Tap
from tokenloom_worker.runner.swap import Swap
from tokenloom_worker.runner.tails import record_with_tails
from tokenloom_worker.scheduling.plan import MAX_OUTSTANDING_PLANS, Limits, Slice

log = logging.getLogger(__name__)


class Stage:
    def __init__(
        self,
        decoder: Network,
        device: Device,
        limits: Limits,
        cache_dtype: torch.dtype,
        kv_scales: Mapping[int, Tensor],
        split: Split,
        links: Links,
        inputs: ModelInputs,
        encoder: Encoder | None,
        adapters: PoolShape | None,
        tap: Tap | None = None,
    ) -> None:
        self.adapters = AdapterPool(adapters, limits.max_batch_tokens, device) if adapters else None
        if self.adapters:
            assert isinstance(decoder, Decoder)
            decoder = decoder.with_sites(self.adapters.sites)
        spec, shard, ops, place = decoder.spec, decoder.shard, device.ops, device.place
        self.decoder, self.device, self.limits, self.split, self.links = decoder, device, limits, split, links
        self.inputs, self.encoder = inputs, encoder
        self.last = split.stage == split.stages - 1
        self.vocabulary = adapters.tokens.stop if adapters else spec.vocab_size  # the logits in a row
        self.graphs: dict[int, Replay] = {}  # by bucket, for steps that only decode
        self.prompt_graphs: dict[int, Replay] = {}  # and for the others
        self.memory = Caches(cache_specs(spec, shard), shard.layers, limits, cache_dtype, kv_scales, device, tap)
        self.caches, self.cache_tensors = self.memory.by_layer, list(self.memory.tensors.values())
        self.copies = BlockCopies(self.memory)
        self.swap = Swap(self.memory, limits, device) if limits.swaps else None

        # Inputs stay where they are, since a graph holds their addresses.
        largest = largest_extent(limits)
        rows = partial(torch.zeros, dtype=device.activation_dtype, device=place)
        self._indices = torch.zeros(sum(largest.columns), dtype=torch.int32, device=place)
        # With images, the first stage too is given its embeddings, so that one recording or graph serves every step.
        given = split.stage or inputs.images or spec.drafter
        self._received = rows(largest.tokens, spec.carried_width) if given else None
        # A step's Python runs on caches that the weights have just flushed, where each view costs microseconds.
        self._latest: tuple[Extent, tuple[ForwardBatch, Tensor]] | None = None
        self._runs_ahead = device.queue.depth > 1
        self._drawn = self._indices.new_zeros(MAX_OUTSTANDING_PLANS * limits.max_batch_size)
        self._forward: Callable[[ForwardBatch], Tensor] = partial(
            decoder.forward, caches=self.caches, layers=shard.layers
        )
        if self.memory.states or tap:
            assert isinstance(decoder, Decoder)
            self._forward = partial(
                decoder.forward,
                caches=self.caches,
                layers=shard.layers,
                states=self.memory.states,
                taps=tap.layers if tap else (),
                keep=self.memory.hidden.keep if self.memory.hidden else None,
            )
        self._logits: Callable[[Any], Tensor] = lambda inputs: decoder.logits(*inputs)
        if isinstance(decoder, Decoder) and decoder.tail_start and device.on_host and not (device.capture or tap):
            self._forward = record_with_tails(ops, self._forward, self._view(largest)[0])
        elif decoder.recordable:
            self._forward = ops.record(self._forward, self._view(largest)[0])
        if decoder.recordable and self.last:
            slots = [self._indices.new_zeros(device.logit_rows)] if self.adapters else []
            self._logits = ops.record(self._logits, (rows(device.logit_rows, spec.hidden_size), *slots))

    def capture(self) -> bool:
        """Fills `graphs` and `prompt_graphs`, and says whether that worked."""
        assert self.device.capture
        buckets = [(size, True) for size in reversed(prompt_bucket_sizes(self.limits.max_batch_tokens))]
        buckets += [(size, False) for size in reversed(bucket_sizes(self.limits.max_batch_size))]
        replays = self.device.capture([self._capturable(*bucket) for bucket in buckets])
        for (size, prompt), replay in zip(buckets, replays, strict=False):
            (self.prompt_graphs if prompt else self.graphs)[size] = replay
        return bool(replays)

    def replays_rightly(self) -> bool:
        """Whether every graph gives what an eager step does, on other tokens than it saw. All peers ask together."""
        if self._received is not None:
            count = self._received.numel()
            self._received.copy_(torch.arange(count, device=self.device.place).sin().view_as(self._received))
        exact, wrong = self.device.reproducible and not self.links.peers, []
        for prompt, graphs in ((True, self.prompt_graphs), (False, self.graphs)):
            for size, replay in graphs.items():
                function = self._capturable(size, prompt, first_token=size)
                function.prepare()
                rows = self._made_up_length(size) if not (prompt and self.last) else 1  # the others are padding
                replayed, eager = replay()[:rows].float().clone(), function.run()[:rows].float()
                if not bool(((eager - replayed).norm(dim=1) <= (0 if exact else 0.02) * eager.norm(dim=1)).all()):
                    wrong.append(size)
        if wrong:
            log.error("the graph for %d tokens does not give what an eager step does, so steps run eagerly", wrong[0])
        return not wrong

    def drawn_at(self, number: int) -> int:
        """Where the tokens that a step draws are kept for later steps."""
        return number % MAX_OUTSTANDING_PLANS * self.limits.max_batch_size

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        """On the last stage: the hidden state of each logit row, and the token to score there."""
        extent, pipe, peers = step.extent, self.links.pipe, self.links.peers
        if self.swap:
            self.swap.move(step.transfers)
        self.device.queue.upload(step.indices, self._indices[: len(step.indices)])
        if self.adapters:
            self.adapters.assign(step.adapters)
        if graph := self._graph_for(extent):
            extent = extent._replace(block_ids=0)  # it has views of its own, and this one then lasts for many steps
        if not self._latest or self._latest[0] != extent:
            self._latest = extent, self._view(extent)
        batch, targets = self._latest[1]
        if step.names_tokens:
            ids = batch.token_ids
            # If a draw failed, its request ends before this step is committed, so any token will do.
            ids.copy_(torch.where(ids < 0, self._drawn.index_select(0, (~ids).clamp_(min=0)), ids).clamp_(min=0))
            if peers:
                peers.broadcast(ids)
        if batch.embeddings is not None:
            if pipe and self.split.stage:
                pipe.receive(batch.embeddings, self.split.rank - self.split.shards)()
            else:
                batch.embeddings.copy_(self._embed(batch, step))
        hidden = graph() if graph else self._forward(batch)
        if pipe and not self.last:
            pipe.send(hidden.clone(memory_format=torch.contiguous_format), self.split.rank + self.split.shards)
        return hidden, targets

    def finish(self, step: Step, hidden: Tensor, targets: Tensor, sampling: SamplingBatch) -> Tensor:
        """Samples and scores. The result is one int32 tensor, laid out as `Wanted.result_size` says."""
        ops, wanted, adapters = self.device.ops, step.wanted, self.adapters
        if 0 < wanted.unscored == wanted.rows <= self.device.logit_rows and not adapters:
            logits = self._logits((hidden if wanted.rows == hidden.shape[0] else hidden[: wanted.rows],))
            logits = logits if logits.shape[1] == self.vocabulary else logits[:, : self.vocabulary]
            return self._keep(step, ops.sample(logits, sampling))
        results = [targets[: wanted.draws]]
        for first in range(0, wanted.rows, self.device.logit_rows):
            end = min(first + self.device.logit_rows, wanted.rows)
            if adapters:
                slots = adapters.rows(step.extent).logit_slots[first:end]
                logits = adapters.own_tokens(self._logits((hidden[first:end], slots)), slots)
            else:
                logits = self._logits((hidden[first:end],))[:, : self.decoder.spec.vocab_size]
            if (draws := min(end, wanted.draws) - first) > 0:
                targets[first : first + draws] = ops.sample(logits[:draws], sampling.rows(first, draws))
            if (scored := max(first, wanted.unscored)) < end:
                own, ids, values = ops.score(
                    logits[scored - first :], targets[scored:end].clamp(min=0), wanted.alternatives
                )
                results.append(torch.cat([own[:, None].view(torch.int32), ids, values.view(torch.int32)], 1).flatten())
        self._keep(step, results[0])
        return torch.cat(results)

    def _keep(self, step: Step, tokens: Tensor) -> Tensor:
        if self._runs_ahead:
            at = self.drawn_at(step.number)
            self._drawn[at : at + step.wanted.draws] = tokens
        return tokens

    def _embed(self, batch: ForwardBatch, step: Step) -> Tensor:
        assert isinstance(self.decoder, Decoder)
        if not len(step.features):
            return self.decoder.embed(batch)
        places = self._indices.new_empty(len(step.features))
        self.device.queue.upload(step.features, places)
        rows, cached = places.long().chunk(2)

        def overwrite(x: Tensor, column: int) -> None:
            if self.encoder:
                x.index_copy_(0, rows, self.encoder.read(cached, column, x.shape[1]).to(x.dtype))
            if self.links.peers:
                self.links.peers.broadcast(x)

        if (token := self.decoder.spec.images.token_id) is not None:
            batch.token_ids.index_fill_(0, rows, token)
        return self.decoder.embed(batch, overwrite)

    def _graph_for(self, extent: Extent) -> Replay | None:
        prompt = bool(extent.decoded_counts)
        graph = (self.prompt_graphs if prompt else self.graphs).get(extent.tokens)
        own = graph and (prompt_extent if prompt else decode_extent)(self.limits, extent.tokens)
        return graph if own and own == extent._replace(block_ids=own.block_ids) else None

    def _made_up_length(self, size: int) -> int:
        limits = self.limits
        return min(size, limits.max_model_len, limits.blocks // len(limits.groups) * limits.block_size)

    def _capturable(self, size: int, prompt: bool, first_token: int = 0) -> Capturable:
        """A step of one made-up sequence, whose rows read only the keys that the step itself writes."""
        limits, length = self.limits, self._made_up_length(size)
        blocks = -(-length // limits.block_size)
        tables = [range(group * blocks, (group + 1) * blocks) for group in range(len(limits.groups))]
        ids = [(first_token + 37 * row) % self.decoder.spec.vocab_size for row in range(length)]
        if prompt:  # with a decoded row at its end
            piece = Slice(0, ids, tables, prompt_length=max(length - 1, 1))
            step, extent = (
                build_step(0, [piece], ids, [0], limits, [], prompt_buckets=[size]),
                prompt_extent(limits, size),
            )
        else:
            slices = [Slice(row, [token], tables, continues=row > 0) for row, token in enumerate(ids)]
            step, extent = build_step(0, slices, ids, range(length), limits, [size]), decode_extent(limits, size)
        prepare = partial(self.device.queue.upload, step.indices, self._indices[: len(step.indices)])
        return Capturable(prepare, partial(self._forward, self._view(extent)[0]))

    def _view(self, extent: Extent) -> tuple[ForwardBatch, Tensor]:
        batch, targets = view_batch(self._indices, extent)
        if self.adapters:
            batch = batch._replace(adapters=self.adapters.rows(extent))
        return (
            batch if self._received is None else batch._replace(embeddings=self._received[: extent.tokens])
        ), targets
