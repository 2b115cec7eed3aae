import copy

import pytest
import torch
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated

from endstop.kernels.cpu_linear import PackedLinear
from endstop.kernels.cpu_norm import fuse_norms


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 16), (64, 45), (1400, 100)])
def test_the_packed_product_equals_torchs(stored, inputs, outputs):
    torch.manual_seed(0)
    linear = torch.nn.Linear(inputs, outputs).to(stored).float().requires_grad_(False)
    packed, x = PackedLinear(linear), torch.randn(1, 200, inputs)
    assert torch.equal(packed.weight, linear.weight)
    for rows in [*range(15), 97, 200]:
        torch.testing.assert_close(packed(x[:, :rows]), linear(x[:, :rows]), atol=2e-5, rtol=1e-5)
        assert torch.equal(packed(x[:, :rows]), packed(x)[:, :rows])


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
