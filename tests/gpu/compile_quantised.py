"""As compile_for.py, for quantised linear layers and experts.

python -m tests.gpu.compile_quantised TARGET [CASE [ROWS ...]]
"""

import json
import sys

from ferrule.backend import ExpertsSpec
from ferrule_gpu.moe import GpuExperts
from ferrule_gpu.quantised import GpuQuantisedLinear
from tests.gpu.compile_for import BF16, absent_platform, described, loaded, meta
from tests.gpu.quantised import PUBLISHED, ROWS


def run(spec, rows, platform):
    if isinstance(spec, ExpertsSpec):
        x, ids = meta(rows, spec.width, dtype=BF16), meta(rows, spec.top_k)
        loaded(GpuExperts, spec, platform)(x, ids, ids.float(), x)
    else:
        residual = meta(rows, spec.out_features, dtype=BF16) if spec.residual else None
        layer = loaded(GpuQuantisedLinear, spec, platform)
        layer(meta(rows, spec.in_features, dtype=BF16), residual)


def main(target, name=None, *only):
    report = []
    for specs in [PUBLISHED[name]] if name else PUBLISHED.values():
        platform = absent_platform(target)
        for spec in specs:
            for rows in map(int, only or ROWS):
                run(spec, rows, platform)
        report += described(platform)
    print(json.dumps(report, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
