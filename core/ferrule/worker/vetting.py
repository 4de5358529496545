"""Holds a model that ferrule did not write to what its own code gives."""

import torch

from ferrule.backend import Platform
from ferrule.errors import FerruleError, describe
from ferrule.models.model import Model
from ferrule.worker.steps import Steps

_DECODES = 5


def vet(model: Model, name: str, platform: Platform) -> None:
    """Runs the sample as the engine would: packed behind another request, then token by token.

    That shows up a model that mixes tokens outside its attention, or counts positions itself.
    """
    if model.sample is None:
        return
    token_ids, expected = model.sample
    prompt = len(token_ids) - _DECODES
    steps = Steps(model.operations(), platform, [len(token_ids)] * 2)
    packed = torch.cat([token_ids.flip(0), token_ids[:prompt]])
    try:
        hidden = [model(packed, steps.next({"other": len(token_ids), "sample": prompt}))[-prompt:]]
        for token_id in token_ids[prompt:, None]:
            hidden.append(model(token_id, steps.next({"sample": 1}, decode=True)))
        found = model.logits(torch.cat(hidden)).float().log_softmax(dim=1)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise FerruleError(f"{name} cannot run on ferrule's cache: {describe(error)}") from error
    rounding = torch.finfo(model.sizes.dtype).eps * expected.float().norm(dim=1)  # of large logits
    expected = expected.float().log_softmax(dim=1)
    spread = (expected - expected.mean(dim=1, keepdim=True)).norm(dim=1)
    errors = (((found - expected).norm(dim=1) - rounding) / spread).nan_to_num(torch.inf)
    # In 16 bits a token now and then goes to another expert, so the median is what counts.
    if model.sizes.dtype == torch.float32:
        worst, allowed = float(errors.max()), 2e-3
    else:
        worst, allowed = max(float(part.median()) for part in errors.split(prompt)), 0.15
    if worst > allowed:
        raise FerruleError(
            f"{name} gives other logits on ferrule's cache than in transformers alone (they are "
            f"{worst:.1%} apart), so it needs a family of its own"
        )
    model.sample = None
