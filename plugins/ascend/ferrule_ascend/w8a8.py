"""Products of int8 with int8 on A2 and A3. Each row of the input is given a scale on the way."""

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import ExpertsSpec, LinearSpec, MatrixSpec, Weights
from ferrule_ascend.experts import AscendExperts, Product
from ferrule_ascend.linear import AscendLinear, refuse_quantised, to_nz


def _refuse(spec: MatrixSpec) -> str | None:
    if spec.format and not spec.format.narrow_inputs:
        return "would round the inputs"
    return refuse_quantised(spec)


class W8A8Linear(AscendLinear):
    handles = AscendLinear.handles | {"int8"}

    weight_scales: Tensor

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        return _refuse(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        bias = {"bias": weights["bias"].float()} if self.spec.bias else {}
        return weights | bias | {"weight": to_nz(weights["weight"].mT.contiguous())}

    def matmul(self, x: Tensor) -> Tensor:
        codes, scales = torch_npu.npu_dynamic_quant(x)
        return torch_npu.npu_quant_matmul(
            codes,
            self.weight,
            self.weight_scales.flatten(),
            pertoken_scale=scales,
            bias=self.bias,
            output_dtype=x.dtype,
        )


class W8A8Experts(AscendExperts):
    handles = AscendExperts.handles | {"int8"}

    @classmethod
    def refuses(cls, spec: ExpertsSpec) -> str | None:
        return _refuse(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        dtype = torch.float32 if self.spec.dtype == torch.float16 else torch.bfloat16
        names = (f"{name}_scales" for name in self.spec.matrices)
        return super().pack(weights) | {x: weights[x].squeeze(2).to(dtype) for x in names}

    def as_operand(self, weight: Tensor) -> Tensor:
        return to_nz(weight.mT.contiguous())

    def transform(self, rows: Tensor, product: Product) -> Tensor:
        def scaled(name: str, codes: Tensor, scales: Tensor) -> Tensor:
            both = {"scale": [self.weights[f"{name}_scales"]], "per_token_scale": [scales]}
            return product(name, codes, output_dtype=rows.dtype, **both)

        y = scaled("gate_up", *torch_npu.npu_dynamic_quant(rows))
        if self.spec.clamp:
            hidden = torch_npu.npu_dynamic_quant(self.gate(y))
        else:
            hidden = torch_npu.npu_dequant_swiglu_quant(y, activate_left=True, quant_mode=1)
        return scaled("down", *hidden)
