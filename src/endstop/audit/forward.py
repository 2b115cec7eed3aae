"""A plain transformers forward pass, in a chosen precision and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from endstop.contract.errors import CheckpointError, EngineError

_LOGITS_AT_ONCE = 1 << 25
_MATMULS = {"linear", "addmm", "mm", "bmm", "matmul", "__matmul__", "scaled_dot_product_attention"}


class _WeightsAs(TorchFunctionMode):
    """Casts each weight as it is used, so the model is neither changed nor held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__getitem__", "embedding") and any(map(_is_weight, args)):
            return func(*args, **kwargs).to(self._dtype)  # casts the rows, not the table
        args = [each.to(self._dtype) if _is_weight(each) else each for each in args]
        kwargs = {
            k: each.to(self._dtype) if _is_weight(each) else each for k, each in kwargs.items()
        }
        if name in _MATMULS and any(map(_is_narrow, args)) and args[0].is_cpu:
            # Accelerators accumulate in float32 too, and most CPUs are 7 times as fast this way.
            wide = {k: _widened(each) for k, each in kwargs.items()}
            return func(*map(_widened, args), **wide).bfloat16()
        return func(*args, **kwargs)


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.is_floating_point()


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


def _widened(value: Any) -> Any:
    return value.float() if _is_narrow(value) else value


@contextmanager
def for_scoring(model: Any) -> Iterator[None]:
    """A trainer's model gets back its training mode and its attention kernel afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    attention = model.config._attn_implementation
    try:
        model.eval()
        if "flash" in (attention or ""):  # which has no float32
            model.config._attn_implementation = "sdpa"
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        if model.config._attn_implementation != attention:
            model.config._attn_implementation = attention
        for module, was_training in modes:
            module.training = was_training


def logits_of(
    model: Any, sequences: Sequence[list[int]], wanted: Sequence[list[int]], dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """The float32 logits after the `wanted` positions of each sequence, as [some, vocabulary].

    The layers run once. The output head is then fed their hidden states piece by piece, through
    the model's own `forward`, which may scale or cap the logits.
    """
    head = model.get_output_embeddings()
    if head is None:
        raise CheckpointError("The model has no output head. Give a causal LM.")
    longest = max(map(len, sequences))
    # Attention is causal, so padding on the right changes nothing.
    padded = [each + [0] * (longest - len(each)) for each in sequences]
    inputs = torch.tensor(padded, device=model.device)
    places = [row * longest + at for row, positions in enumerate(wanted) for at in positions]
    size = max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)
    pieces: list[torch.Tensor] = []

    def next_piece(_: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        if not pieces:
            pieces.extend(arguments[0].flatten(0, 1)[places].split(size))
        return (pieces.pop(0)[None],)

    for _ in range(0, len(places), size):
        try:
            with head.register_forward_pre_hook(next_piece), _computing_in(model, dtype):
                logits = model(input_ids=inputs, use_cache=False).logits
        except (RuntimeError, IndexError) as error:
            raise EngineError(f"The forward pass in {dtype} failed: {error}") from error
        inputs = inputs[:1, :1]
        yield logits[0].float()


def _computing_in(model: Any, dtype: torch.dtype) -> AbstractContextManager[Any]:
    is_plain = dtype == torch.float32 and all(each.dtype == dtype for each in model.parameters())
    return nullcontext() if is_plain else _WeightsAs(dtype)
