"""The paged attention kernel against the reference, which runs on the CPU in float32."""

import math
import random

import pytest
import torch

from endstop.contract.model_input import PAGE_TOKENS
from endstop.engine.attention import GatheredAttention
from endstop.engine.cuda_attention import TOLERANCES, TritonAttention, gpu_attention
from endstop.kernels import cuda_attention
from tests.gpu.device import DEVICE, ON_GPU, waits_in
from tests.gpu.steps import random_step

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SMALL = 4, 2, 16, 16  # heads, KV heads, dim, value_dim


def assert_equals_the_reference(step, on_device=None):
    dtype = step.tensors[0].dtype
    found = (on_device or step.to(DEVICE)).run(TritonAttention).cpu()
    expected = step.to("cpu", F32).run(GatheredAttention)
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    # Of the larger of its own length and the usual one, since a short vector may cancel to nothing.
    lengths = expected.norm(dim=-1)
    errors = (found - expected).norm(dim=-1) / lengths.clamp(min=lengths.median())
    assert errors.max() <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (F32, (2, 2, 12, 6), {}),
        (F32, (6, 2, 80, 80), {"softcap": 2.0, "sinks": True}),
        (F32, (2, 1, 256, 256), {}),
        (BF16, (8, 2, 128, 128), {}),
        (BF16, (7, 1, 64, 64), {"sinks": True}),
        (BF16, (2, 2, 192, 128), {}),
        (BF16, (2, 1, 256, 256), {"softcap": 2.0}),
        (F16, (3, 1, 96, 96), {"softcap": 50.0, "sinks": True}),
        (F16, (71, 1, 6, 6), {}),
    ],
    ids=str,
)
def test_mixed_batches_equal_the_reference(dtype, shape, options):
    rng = random.Random(str(shape))
    for seed in range(24 if ON_GPU else 3):
        longest = rng.choice([100, 3000]) if ON_GPU else 70
        counts = [1, 1, rng.randint(2, 6), rng.randint(7, 200 if ON_GPU else 300 // shape[0] + 7)]
        starts = [rng.choice([0, 15, 16, rng.randrange(longest), longest]) for _ in counts]
        extents = [(start, start + count) for start, count in zip(starts, counts, strict=True)]
        rng.shuffle(extents)
        window = [None, rng.choice([1, 5, 16]), rng.randint(17, longest)][seed % 3]
        step = random_step(extents, dtype, shape, window, **options, seed=seed)
        assert_equals_the_reference(step)


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_few_long_sequences_split_their_keys(dtype, window, monkeypatch):
    counts, split_count = [], cuda_attention.split_count
    monkeypatch.setattr(
        cuda_attention, "split_count", lambda *args: counts.append(split_count(*args)) or counts[-1]
    )
    # The short ones leave most of their splits empty.
    extents = [(1100, 1101), (0, 1), (790, 800), (0, 3)]
    assert_equals_the_reference(random_step(extents, dtype, SMALL, window, sinks=True))
    assert len(counts) == 2
    assert min(counts) > 1


def test_pages_outside_the_window_are_not_read():
    step = random_step([(200, 201), (150, 190)], F32, SMALL, window=20)
    poisoned = step.to(DEVICE)
    for span in step.spans:
        for cache in poisoned.tensors[3:]:
            cache[:, span.sequence.slots(0, span.start - 19)] = math.nan
    assert_equals_the_reference(step, poisoned)


def test_a_span_reads_the_pages_that_another_fills_in_the_same_step():
    step = random_step([(32, 33), (0, 40), (32, 37)], F32, SMALL)
    for span in step.spans:
        span.sequence.pages[:2] = step.spans[1].sequence.pages[:2]
    assert_equals_the_reference(step)


def test_a_cache_of_over_two_to_the_31_elements():
    step = random_step([(40, 41), (20, 30)], BF16, (8, 2, 128, 128))
    moved = random_step([(40, 41), (20, 30)], BF16, (8, 2, 128, 128)).to(DEVICE)
    unused = 1 << 23  # slots, which a CPU does not even map
    for place in (3, 4):
        small = moved.tensors[place]
        moved.tensors[place] = small.new_empty(2, unused + small.shape[1], 128)
        moved.tensors[place][:, unused:] = small
    for span in moved.spans:
        span.sequence.pages = [page + unused // PAGE_TOKENS for page in span.sequence.pages]
    assert_equals_the_reference(step, moved)


def test_a_step_never_waits_for_the_device():
    step = random_step([(600, 601), (0, 20)], F32, SMALL, sinks=True).to(DEVICE)
    output = step.run(TritonAttention)  # compiles
    assert waits_in(lambda: step.run(TritonAttention)) == 0
    assert waits_in(lambda: output.tolist()) > 0


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_check_at_start_up_passes(dtype):
    assert gpu_attention(DEVICE, dtype) is TritonAttention


@pytest.mark.parametrize("ignored", ["window", "softcap", "sinks"])
def test_the_check_at_start_up_catches_a_wrong_kernel(ignored, monkeypatch):
    attend = cuda_attention.attend

    def forgetful(*arguments):
        given = dict(zip(["window", "softcap", "sinks"], arguments[-3:], strict=True))
        attend(*arguments[:-3], **given | {ignored: None})

    monkeypatch.setattr(cuda_attention, "attend", forgetful)
    with pytest.warns(UserWarning, match="off the reference's"):
        assert gpu_attention.__wrapped__(DEVICE, BF16) is GatheredAttention
