#!/usr/bin/env bash
# Compiles vLLM's AVX2 CPU kernels from its sdist into an environment that holds its wheel.
# The wheel has no CPU kernels. Upstream does not support this build; it is for tests only.
# Usage: build_vllm_kernels.sh ENVIRONMENT UNPACKED_SDIST
set -euo pipefail
python=$1/bin/python
export source=$2
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

mkdir -p "$source/objects"
cd "$source/csrc/cpu"
"$python" generate_cpu_attn_dispatch.py
# Without the block that registers the oneDNN ops, vLLM uses torch's own linear.
sed 's/^#if defined(__AVX512F__) || defined(__AVX2__) || .*\\$/#if 0 || \\/' \
  torch_bindings.cpp > bindings_without_onednn.cpp

export flags="-std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION
  -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2
  -I$source/csrc -I$packages/torch/include -I$packages/torch/include/torch/csrc/api/include
  -I$headers"
echo '#include <torch/all.h>' > "$source/objects/torch.h"
g++ $flags -x c++-header "$source/objects/torch.h"
printf '%s\n' cpu_attn block_table input_batch bindings_without_onednn utils sampling_kernels \
  activation layernorm pos_encoding cpu_isa spec_decode_utils sgl-kernels/fla cpu_fused_moe \
  mamba_cpu fp8_quant mla_decode dynamic_4bit_int_moe_cpu |
  xargs -P "$(nproc)" -I{} bash -c \
    'g++ $flags -include "$source/objects/torch.h" -c {}.cpp -o "$source/objects/$(basename {}).o"'
g++ -shared -fopenmp "$source"/objects/*.o -L"$packages/torch/lib" -ltorch -ltorch_cpu -lc10 \
  -o "$packages/vllm/_C_AVX2.abi3.so"

# On x86 vLLM wants triton-cpu, which is not on PyPI. Select the runner that it ships for Arm.
sed -i \
  -e 's/^\( *if \)cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/\1False:/' \
  -e 's/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return not HAS_TRITON/' \
  "$packages/vllm/platforms/cpu.py"

# On a CPU with AVX-512 or AMX it would look for kernels that this build lacks.
wider='torch\.cpu\._is_(avx512|amx)[a-z0-9_]*_supported\(\)'
grep -rlE --include='*.py' "$wider" "$packages/vllm" | xargs sed -i -E "s/$wider/False/g"
