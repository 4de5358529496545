"""As compile_for, for the single layers of tests/gpu/models.py.

python -m tests.gpu.compile_layers TARGET [LAYER [ROWS ...]]
"""

import json
import sys

from ferrule.backend import EmbeddingSpec, NormSpec
from ferrule.worker.shapes import Shapes
from ferrule_gpu.rowwise import GpuEmbedding, GpuNorm
from tests.gpu import compile_for
from tests.gpu.compile_for import BF16, loaded, meta
from tests.gpu.models import ATTENTIONS, LINEARS


def run_rowwise(platform):
    spec = EmbeddingSpec(dtype=BF16, vocab_size=262208, width=2560, scale=2560**0.5)
    loaded(GpuEmbedding, spec, platform)(meta(2))
    spec = NormSpec(dtype=BF16, width=6144, eps=1e-5, spans=(2048, 2048))
    loaded(GpuNorm, spec, platform)(meta(2, spec.width, dtype=BF16))


def main(target, name=None, *only):
    platform = compile_for.absent_platform(target)
    shapes = [s for s in Shapes(2048, 512, 32768).every() if not only or str(s.tokens) in only]
    for layer in [name] if name else ATTENTIONS | LINEARS:
        for shape in shapes:
            if layer in ATTENTIONS:
                compile_for.run_attention(ATTENTIONS[layer], shape, platform)
            else:
                compile_for.run_linear(LINEARS[layer], shape.tokens, platform)
    run_rowwise(platform)
    print(json.dumps(compile_for.described(platform)))


if __name__ == "__main__":
    main(*sys.argv[1:])
