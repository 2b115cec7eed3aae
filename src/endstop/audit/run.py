"""`audit_rollouts`: the audit as one call."""

import os
from typing import Any

from endstop.audit.claims import Claims
from endstop.audit.reader import RowReader, Source, raw_rows
from endstop.audit.report import AuditReport
from endstop.audit.survey import Progress, Survey
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import CheckpointError, EngineError, SettingError
from endstop.contract.layers import resolve
from endstop.contract.names import quote
from endstop.contract.params import ParamsLike, as_params

DEFAULT_BUDGET, LEAST_BUDGET, MOST_BUDGET = 10_000, 100, 200_000


def audit_rollouts(
    model: Any,
    rollouts: Source,
    params: ParamsLike = None,
    *,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
    budget: int = DEFAULT_BUDGET,
    device: Any = "auto",
    dtype: Any = "auto",
    encoding: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> AuditReport:
    """Find out how rollouts were really sampled, given the settings that are claimed for them.

    `model` is a hub name, a folder, a `Checkpoint`, or a loaded transformers model, which is left
    as it was. That one's tokenizer comes from `checkpoint`, by default where it was loaded from.
    `rollouts` is a path, or dicts, `Completion`s or `Trajectory`s. About `budget` tokens are
    rescored. `progress` is called with a stage's name, how much is done, and the total or `None`.
    """
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError:
        raise EngineError("The audit needs torch. Install Endstop's 'local' extra.") from None
    from endstop.audit.assembly import audit_sample, load

    claimed = as_params(params, **settings)
    resolve(claimed)
    if type(budget) is not int or not LEAST_BUDGET <= budget <= MOST_BUDGET:
        raise SettingError(
            f"budget should be from {LEAST_BUDGET} to {MOST_BUDGET:,} tokens, not {quote(budget)}."
        )
    is_loaded = not isinstance(model, str | os.PathLike | Checkpoint)
    if checkpoint and not is_loaded:
        raise SettingError("checkpoint goes with a loaded model. Leave it out.")
    model = _unwrapped(model) if is_loaded else model
    checkpoint = _checkpoint(checkpoint or (_source_of(model) if is_loaded else model))
    progress = progress or (lambda *_: None)
    claims, survey = Claims(claimed), Survey(checkpoint, budget)
    # Reading it all first finds a broken file before the model loads.
    survey.read(raw_rows(rollouts, encoding), RowReader(checkpoint, claims), progress)
    if not is_loaded:
        model = load(checkpoint, device, dtype)
    return audit_sample(model, checkpoint, survey, claims, progress)


def _unwrapped(model: Any) -> Any:
    """DistributedDataParallel and its like keep the model in `module`."""
    while not hasattr(model, "get_output_embeddings"):
        if not hasattr(model, "module"):
            raise SettingError(
                "model should be a name, a folder, a Checkpoint or a transformers causal LM, "
                f"not a {type(model).__name__}."
            )
        model = model.module
    return model


def _source_of(model: Any) -> str:
    if not (source := model.config.name_or_path):
        raise CheckpointError(
            "The model was not loaded from files. Give its tokenizer's as checkpoint."
        )
    return str(source)


def _checkpoint(source: Checkpoint | str | os.PathLike[str]) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else Checkpoint.load(source)
