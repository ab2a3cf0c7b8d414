"""The registry of layer kinds, by the class of their spec."""

from typing import Any

from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.layers.delta_net import DeltaNet, DeltaNetSpec
from tokenloom_worker.models.layers.experts import ExpertsSpec, MixtureOfExperts
from tokenloom_worker.models.layers.joined_attention import JoinedAttention, JoinedAttentionSpec
from tokenloom_worker.models.layers.kind import FeedForward, Mixer
from tokenloom_worker.models.layers.latent_attention import LatentAttention, LatentAttentionSpec
from tokenloom_worker.models.layers.mamba import Mamba, MambaSpec
from tokenloom_worker.models.layers.mlp import Mlp
from tokenloom_worker.models.layers.mlp_and_experts import MlpAndExperts, MlpAndExpertsSpec
from tokenloom_worker.models.layers.short_convolution import ShortConvolution, ShortConvolutionSpec
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec

MIXERS: dict[type, type[Mixer[Any]]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    JoinedAttentionSpec: JoinedAttention,
    LatentAttentionSpec: LatentAttention,
    MambaSpec: Mamba,
    ShortConvolutionSpec: ShortConvolution,
}
FEED_FORWARDS: dict[type, type[FeedForward[Any]]] = {
    MlpSpec: Mlp,
    ExpertsSpec: MixtureOfExperts,
    MlpAndExpertsSpec: MlpAndExperts,
}
