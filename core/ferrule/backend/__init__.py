"""The contract between the core and a hardware plugin.

Each kernel interface is also its own reference in plain torch, and that is its specification.
"""

from ferrule.backend.attention import AttentionBackend, AttentionSpec
from ferrule.backend.cached import Cached, Paged
from ferrule.backend.communicator import Communicator
from ferrule.backend.embedding import Embedding, EmbeddingSpec
from ferrule.backend.formats import Format, MatrixSpec, Quantised
from ferrule.backend.graphs import Graph, GraphBackend
from ferrule.backend.kernel import Kernel, Spec, Weights
from ferrule.backend.latent import LatentAttention, LatentSpec
from ferrule.backend.linear import Layer, LayerSpec, Linear, LinearSpec
from ferrule.backend.lora import Lora, LoraSpec
from ferrule.backend.moe import Clamp, Experts, ExpertsSpec, Groups, Router, RouterSpec, Routing
from ferrule.backend.norm import Norm, NormSpec
from ferrule.backend.platform import Platform
from ferrule.backend.recurrent import Recurrent, RecurrentSpec
from ferrule.backend.sampler import Sampled, Sampler, SamplerSpec, TopLogprobs
from ferrule.backend.step import Adapters, Adjustments, Filters, Ints, Layout, Sampling, Shape, Step
from ferrule.protocol import Reach

__all__ = [
    "Adapters",
    "Adjustments",
    "AttentionBackend",
    "AttentionSpec",
    "Cached",
    "Clamp",
    "Communicator",
    "Embedding",
    "EmbeddingSpec",
    "Experts",
    "ExpertsSpec",
    "Filters",
    "Format",
    "Graph",
    "GraphBackend",
    "Groups",
    "Ints",
    "Kernel",
    "LatentAttention",
    "LatentSpec",
    "Layer",
    "LayerSpec",
    "Layout",
    "Linear",
    "LinearSpec",
    "Lora",
    "LoraSpec",
    "MatrixSpec",
    "Norm",
    "NormSpec",
    "Paged",
    "Platform",
    "Quantised",
    "Reach",
    "Recurrent",
    "RecurrentSpec",
    "Router",
    "RouterSpec",
    "Routing",
    "Sampled",
    "Sampler",
    "SamplerSpec",
    "Sampling",
    "Shape",
    "Spec",
    "Step",
    "TopLogprobs",
    "Weights",
]
