"""The trial that a runner must pass at load."""

import torch

from endstop.contract.errors import CheckpointError
from endstop.engine.model import Model
from endstop.engine.runner import Runner
from endstop.engine.sequence import Span, Tokens

_TOKENS = 9


class Trial:
    """Two short sequences, with the logits that a plain forward gives them."""

    def __init__(self, model: Model) -> None:
        vocab_size = model.get_input_embeddings().weight.shape[0]
        generator = torch.Generator().manual_seed(0)
        token_ids = torch.randint(vocab_size, (2, _TOKENS), generator=generator)
        self._token_ids = token_ids.tolist()
        try:
            plain = [model(row[None].to(model.device), use_cache=False).logits for row in token_ids]
        except Exception as error:
            raise CheckpointError(f"The model's own forward pass fails: {error}") from error
        self._expected = torch.cat(plain).float().nan_to_num(0, 0, 0)
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.1

    def passes(self, runner: Runner) -> bool:
        stops = [4, 7, 8, _TOKENS] if runner.splits_prompts else [7, 8, _TOKENS]
        error = _logits(runner, self._token_ids, stops) - self._expected
        # A shift of a whole row changes no probability, and is most of bfloat16's rounding.
        error, spread = (each - each.mean(-1, keepdim=True) for each in (error, self._expected))
        return bool(error.norm() <= self._tolerance * spread.norm() + 1e-6)

    def problem_of(self, runner: Runner) -> str | None:
        """For a fast path that has a fallback."""
        try:
            return None if self.passes(runner) else "its logits differ from a plain forward's"
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def is_batch_invariant(self, runner: Runner) -> bool:
        batched = _logits(runner, self._token_ids, [_TOKENS])[:1]
        return torch.equal(batched, _logits(runner, self._token_ids[:1], [_TOKENS - 1, _TOKENS]))


def _logits(runner: Runner, token_ids: list[list[int]], stops: list[int]) -> torch.Tensor:
    """[sequences, tokens, vocabulary], computed in steps that end at `stops`."""
    runner.reserve(len(token_ids))
    sequences = [Tokens(each) for each in token_ids]
    for page, sequence in enumerate(sequences):
        sequence.pages = [page]
    parts = []
    for start, stop in zip([0, *stops], stops, strict=False):
        logits = runner.run([Span(sequence, start, stop, start) for sequence in sequences])
        parts.append(logits.reshape(len(sequences), stop - start, -1))
    return torch.cat(parts, dim=1).float().nan_to_num(0, 0, 0)
