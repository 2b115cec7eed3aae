"""Which kernels a device gets. A GPU's must first give the same results as the reference."""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

from endstop.contract.layers import resolve
from endstop.contract.params import SamplingParams
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.sampling import torch_kernel
from endstop.sampling.batch import SampleKernel, sample_batch
from endstop.sampling.finish import Finisher, FinishKernel, Run
from endstop.sampling.reference import sample_row
from endstop.sampling.row import Draw, Row


@dataclass(frozen=True)
class Kernels:
    """One device's sampling kernel and finish kernel."""

    sample: SampleKernel
    finish: FinishKernel


def _sample_on_cpu(*tensors: torch.Tensor) -> None:
    from endstop.kernels import cpu_sample

    cpu_sample.sample_rows(*(each.numpy() for each in tensors))


def _finish_on_cpu(*tensors: torch.Tensor) -> None:
    """For tensors on another device this waits for them, so there it is only a fallback."""
    from endstop.kernels import cpu_finish

    on_host = [each.cpu() for each in tensors]
    cpu_finish.judge_runs(*(each.numpy() for each in on_host))
    tensors[-1].copy_(on_host[-1])


CPU = Kernels(_sample_on_cpu, _finish_on_cpu)
FALLBACK = Kernels(torch_kernel.sample_rows, _finish_on_cpu)


@cache
def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cpu":
        return checked_triton_kernels(device)
    return CPU if _has_numba() else FALLBACK


def _has_numba() -> bool:
    """Another engine's environment may lack it. Only the embedded engine needs a finish kernel."""
    return find_spec("numba") is not None


def checked_triton_kernels(device: torch.device) -> Kernels:
    try:
        from endstop.kernels import cuda_finish, cuda_sample

        kernels = Kernels(cuda_sample.sample_rows, cuda_finish.judge_runs)
        _check_sampler(kernels.sample, device)
        if _has_numba():
            _check_finisher(kernels.finish, device)
    except Exception as error:
        warnings.warn(
            f"The Triton kernels do not work on {device}, so slower torch code samples instead: "
            f"{type(error).__name__}: {error}",
            stacklevel=2,
        )
        return FALLBACK
    return kernels


def _check_sampler(kernel: SampleKernel, device: torch.device) -> None:
    layers = [
        SamplingParams(greedy=True),
        SamplingParams(logit_bias={3: 9}),
        SamplingParams(temperature=0.7, top_p=0.9, logprobs_mode="processed"),
        SamplingParams(temperature=1.5, top_k=20, min_p=0.05, logprobs_mode="tempered"),
        SamplingParams(temperature=5, top_p=0.8, logprobs_mode="processed"),  # past the shortlist
    ]
    scored = SamplingParams(logprobs=0)
    rows = [Row(resolve(each, scored), seed) for seed, each in enumerate(layers)]
    logits = 3 * torch.randn(len(rows), 30_011, generator=torch.Generator().manual_seed(0))
    draws = sample_batch(logits.to(device), rows, kernel).to_host()
    for draw, expected in zip(draws, map(sample_row, logits, rows), strict=True):
        same_token = isinstance(draw, Draw) and draw.token_id == expected.token_id
        if not same_token or not abs(draw.logprob - expected.logprob) < 1e-3:  # type: ignore[operator,union-attr]
            raise ArithmeticError(f"sampled {draw}, and the reference {expected}")


def _check_finisher(kernel: FinishKernel, device: torch.device) -> None:
    vocabulary, ending = Vocabulary([b"a", b"ab", b"c", b"."], [], [3]), frozenset({3})
    params = SamplingParams(stop=["abc", "bb"], max_tokens=4)
    sample = Sample(prompt_token_ids=[0], params=params, stop_set=ending, ending_ids=ending)
    scripts = [[0, 1, 2, 0], [0, 3, 0], [2, 2, 2, 2], [1]]
    runs = [Run(sample, 0, 0, script[:-1]) for script in scripts]
    token_ids = torch.tensor([token for script in scripts for token in script])
    judgements = [
        Finisher(vocabulary, 4, place, each).judge(token_ids.to(place), runs).tolist()
        for place, each in [(device, kernel), (torch.device("cpu"), CPU.finish)]
    ]
    if judgements[0] != judgements[1]:
        raise ArithmeticError(f"judged {judgements[0]}, and the CPU {judgements[1]}")
