"""The contract between the core and a hardware plugin.

Each kernel interface is also its own reference in plain torch, and that is its specification.
"""

from ferrule.backend.attention import AttentionBackend, AttentionSpec
from ferrule.backend.communicator import Communicator
from ferrule.backend.embedding import Embedding, EmbeddingSpec
from ferrule.backend.graphs import Graph, GraphBackend
from ferrule.backend.kernel import Kernel, Spec, Weights
from ferrule.backend.linear import Linear, LinearSpec
from ferrule.backend.norm import Norm, NormSpec
from ferrule.backend.platform import Platform
from ferrule.backend.sampler import Sampled, Sampler, SamplerSpec, TopLogprobs
from ferrule.backend.step import Adjustments, Filters, Ints, Layout, Sampling, Shape, Step

__all__ = [
    "Adjustments",
    "AttentionBackend",
    "AttentionSpec",
    "Communicator",
    "Embedding",
    "EmbeddingSpec",
    "Filters",
    "Graph",
    "GraphBackend",
    "Ints",
    "Kernel",
    "Layout",
    "Linear",
    "LinearSpec",
    "Norm",
    "NormSpec",
    "Platform",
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
