import copy
import random

import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated

from endstop.engine.attention import PagedAttention, Scoring
from endstop.engine.sequence import Span, Tokens
from endstop.kernels.cpu_linear import PackedLinear
from endstop.kernels.cpu_norm import fuse_norms


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 16), (64, 45)])
def test_the_packed_product_equals_torchs(stored, inputs, outputs):
    torch.manual_seed(0)
    linear = torch.nn.Linear(inputs, outputs).to(stored).float().requires_grad_(False)
    packed, x = PackedLinear(linear), torch.randn(1, 200, inputs)
    assert torch.equal(packed.weight, linear.weight)
    for rows in [*range(15), 97, 200]:
        torch.testing.assert_close(packed(x[:, :rows]), linear(x[:, :rows]))
        assert torch.equal(packed(x[:, :rows]), packed(x)[:, :rows])


@pytest.mark.parametrize("seed", range(30))
def test_attention_in_place_equals_gathered_attention(seed):
    rng, spans = random.Random(seed), []
    torch.manual_seed(seed)
    pages = rng.sample(range(20), 20)
    for number in range(4):
        sequence, start = Tokens([]), rng.randrange(60)
        sequence.pages = pages[5 * number : 5 * number + 5]
        spans.append(Span(sequence, start, start + rng.choice([1, 1, 3, 20]), start))
    tokens, dim = sum(span.stop - span.start for span in spans), rng.choice([5, 64])
    inputs = [torch.randn(1, heads, tokens, size) for heads, size in [(6, dim), (2, dim), (2, 7)]]
    caches = [torch.randn(2, 320, dim), torch.randn(2, 320, 7)]
    scoring = Scoring(
        0.4, rng.choice([None, 9]), rng.choice([None, 2.0]), rng.choice([None, torch.randn(6)])
    )
    fast, plain = (
        PagedAttention(spans, torch.device("cpu"), in_place)(
            *inputs, *map(torch.clone, caches), scoring
        )
        for in_place in (True, False)
    )
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)


def gated_norm(width):
    return Mamba2RMSNormGated(width, group_size=width)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm, CohereLayerNorm, gated_norm])
@pytest.mark.parametrize("width", [3, 37, 576])
def test_only_llamas_norm_is_fused_and_it_follows_its_weights(kind, width):
    torch.manual_seed(0)
    plain = kind(width).requires_grad_(False)
    fuse_norms(fused := copy.deepcopy(plain))
    assert ("forward" in vars(fused)) == (kind is LlamaRMSNorm)
    for scale in (0, 1e-5, 1, 1e4):
        x = scale * torch.randn(2, 5, width).transpose(0, 1)
        torch.testing.assert_close(fused(x), plain(x))
        fused.weight.copy_(plain.weight.normal_())
