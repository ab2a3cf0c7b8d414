"""A drafter's steps. Each row names its hidden state as a feature: a row of the served model's `HiddenStates`."""

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.inputs.model_inputs import ModelInputs
from tokenloom_worker.models.drafters.network import DrafterNetwork
from tokenloom_worker.ops.batch import ForwardBatch, SamplingBatch
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import Links
from tokenloom_worker.runner.batch import Step
from tokenloom_worker.runner.hidden_states import HiddenStates
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.plan import Limits


class DrafterStage(Stage):
    def __init__(
        self,
        network: DrafterNetwork,
        device: Device,
        limits: Limits,
        cache_dtype: torch.dtype,
        inputs: ModelInputs,
        served: HiddenStates,
    ) -> None:
        super().__init__(network, device, limits, cache_dtype, {}, Split(), Links(), inputs, None, None)
        self.vocabulary, self.served, self._token_ids = network.drafter.draft_vocab_size, served, network.token_ids

    def finish(self, step: Step, hidden: Tensor, targets: Tensor, sampling: SamplingBatch) -> Tensor:
        """It leaves each draw's own state where the next step can name it."""
        first, draws = self.served.first_draw, step.wanted.draws
        self.served.rows[first : first + draws] = hidden[:draws]
        return super().finish(step, hidden, targets, sampling)

    def _keep(self, step: Step, tokens: Tensor) -> Tensor:
        if self._token_ids is not None:
            tokens.copy_(torch.where(tokens < 0, tokens, self._token_ids.index_select(0, tokens.clamp(min=0))))
        return super()._keep(step, tokens)

    def _embed(self, batch: ForwardBatch, step: Step) -> Tensor:
        rows, kept = step.features.reshape(2, -1)
        sources = np.full(step.extent.tokens, self.served.first_zero, np.int32)
        sources[rows] = kept
        places = self._indices.new_empty(len(sources))
        self.device.queue.upload(sources, places)
        return self.served.rows.index_select(0, places)
