"""Quantises a matrix with no data to calibrate on: each weight goes to its nearest code."""

import torch
from torch import Tensor

from ferrule.backend import Format, Quantised
from ferrule.backend.formats import LARGEST, encode

_PIECE = 2**24  # elements, so that the float32 copies stay small
# With so few codes, it pays to clip a group's extremes for finer steps among the rest.
_CLIPS = 1.0, 0.95, 0.9, 0.85, 0.8


def narrow(matrix: Tensor, form: Format) -> Quantised:
    """If the format has an order, the columns keep theirs."""
    *outer, columns = matrix.shape
    pieces = [_narrow(x, form) for x in matrix.flatten(0, -2).split(max(_PIECE // columns, 1))]
    parts = (torch.cat(part).view(*outer, -1) for part in zip(*pieces, strict=True))
    result = Quantised(*parts)
    if not form.order:
        return result
    order = torch.arange(columns, dtype=torch.int32, device=matrix.device)
    return result._replace(order=order.repeat(*outer[:-1], 1))


def _narrow(rows: Tensor, form: Format) -> list[Tensor]:
    groups = form.in_groups(rows.float())
    if form.zeros:
        scales, zeros = _fit_range(groups, *((0, 15) if form.codes == "int4" else (-128, 127)))
        extras = [scales, zeros.to(torch.int8)]
    else:
        scales = _positive(groups.abs().amax(dim=2, keepdim=True) / LARGEST[form.codes])
        zeros, extras = torch.full_like(scales, 8 * (form.codes == "int4")), [scales]
    if form.codes == "fp4":
        exponents = scales.log2().ceil()
        scales, extras = exponents.exp2(), [(exponents + 127).to(torch.uint8)]
    values = (groups / scales + zeros).flatten(1)[:, : rows.shape[1]]
    return [encode(values, form.codes), *extras]


def _fit_range(groups: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero, by least squares among a few."""
    low, high = groups.aminmax(dim=2, keepdim=True)
    whole = _positive((high.clamp(min=0) - low.clamp(max=0)) / (most - least))
    zeros = least - (low.clamp(max=0) / whole).round()
    errors = []
    for clip in _CLIPS:
        codes = (groups / (clip * whole)).round_().clamp_(least - zeros, most - zeros)
        errors.append(codes.mul_(clip * whole).sub_(groups).norm(dim=2, keepdim=True))
    return whole * whole.new_tensor(_CLIPS)[torch.stack(errors).argmin(dim=0)], zeros


def _positive(scales: Tensor) -> Tensor:
    """A group may be all zeros."""
    return scales.clamp(min=2**-100)
