"""Edits to the logits that need Python: users' processors, and bad words of several tokens."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ferrule.backend import Ints
from ferrule.errors import FerruleError, describe
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Admission, Finish, Request, StepPlan

Edit = Callable[[list[int], Tensor], Tensor]


class Editor:
    """One request's edits, and the output that they read."""

    def __init__(self, admission: Admission, edits: list[Edit]) -> None:
        self.request_id = admission.request.id
        self.output_ids: list[int] = admission.token_ids[len(admission.request.prompt) :].tolist()
        self._edits = edits

    def __call__(self, logits: Tensor) -> None:
        for edit in self._edits:
            logits.copy_(edit(self.output_ids, logits))


class Editors:
    def __init__(self, processors: Sequence[AdapterLogitsProcessor]) -> None:
        self._processors = processors
        self._by_row: dict[int, Editor] = {}

    def update(self, plan: StepPlan) -> dict[int, Finish]:
        """Returns the requests whose processors could not be made, with the causes."""
        errors = {}
        for admission in plan.admitted:
            self._by_row.pop(admission.row, None)
            try:
                if edits := self._edits_for(admission.request):
                    self._by_row[admission.row] = Editor(admission, edits)
            except Exception as error:
                errors[admission.request.id] = _failure(error)
        return errors

    def among(self, rows: Ints) -> dict[int, Editor]:
        """By index in the step."""
        if not self._by_row:
            return {}
        return {i: self._by_row[row] for i, row in enumerate(rows.tolist()) if row in self._by_row}

    def _edits_for(self, request: Request) -> list[Edit]:
        edits = [_ban_phrases(request)] if any(len(word) > 1 for word in request.bad_words) else []
        for processor in self._processors:
            if (edit := processor.new_req_logits_processor(request.params)) is not None:
                edits.append(_with_prompt(edit, request))
        return edits


def apply(editors: dict[int, Editor], logits: Tensor, errors: dict[int, Finish]) -> Tensor:
    """Returns edited logits. An edit that raises fails its own request alone."""
    edited = logits.to(torch.float32, copy=True)
    for index, editor in editors.items():
        try:
            editor(edited[index])
        except Exception as error:
            errors[editor.request_id] = _failure(error)
    return edited


def _with_prompt(edit: Callable[..., Tensor], request: Request) -> Edit:
    parameters = inspect.signature(edit).parameters.values()
    if sum(parameter.default is parameter.empty for parameter in parameters) != 3:
        return edit
    prompt = request.prompt.tolist()
    return lambda output_ids, logits: edit(prompt, output_ids, logits)


def _ban_phrases(request: Request) -> Edit:
    """Forbids the last token of a bad word once the output ends with the others."""
    endings = defaultdict(list)
    for *lead, last in request.bad_words:
        endings[tuple(lead)].append(last)
    sizes, allowed = {len(lead) for lead in endings}, set(request.params.allowed_token_ids or ())

    def edit(output_ids: list[int], logits: Tensor) -> Tensor:
        leads = (tuple(output_ids[len(output_ids) - n :]) for n in sizes if n <= len(output_ids))
        if banned := [token for lead in leads for token in endings.get(lead, ())]:
            if allowed and allowed.issubset(banned):
                raise FerruleError(
                    "bad_words forbids every one of allowed_token_ids here", "bad_words"
                )
            logits[banned] = -torch.inf
        return logits

    return edit


def _failure(error: Exception) -> Finish:
    field = error.field if isinstance(error, FerruleError) else None
    return Finish("error", f"a logits processor failed: {describe(error)}", field)
