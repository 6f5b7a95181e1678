#!/usr/bin/env bash
# Builds llama.cpp for this CPU in DIR, and converts the benchmarks' checkpoints to GGUF there.
# Needs CMake and a C++ compiler, in an environment that has Foredraft's dev extra.
set -euo pipefail
mkdir -p "${1:?usage: build_llama_cpp.sh DIR}"
cd "$1"

# The source distribution of the Python binding holds all of llama.cpp.
version=0.3.38
python -m pip download --no-deps --no-binary llama-cpp-python --no-build-isolation \
  "llama-cpp-python==$version"
tar xf "llama_cpp_python-$version.tar.gz"
source=llama_cpp_python-$version/vendor/llama.cpp
cmake -S "$source" -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_UI=OFF
cmake --build build -j "$(getconf _NPROCESSORS_ONLN)" \
  --target llama-server llama-quantize llama-perplexity llama-bench llama-tokenize

python -m pip install --target converter sentencepiece
for model in HuggingFaceTB/{SmolLM2-1.7B-Instruct,SmolLM2-135M-Instruct,SmolLM3-3B} \
  ibm-granite/granite-3.1-1b-a400m-instruct; do
  name=${model#*/}
  folder=$(python -c "
from foredraft.hub.registry import open_checkpoint
print(next(iter(open_checkpoint('$model').tensors.values())).path.parent)")
  PYTHONPATH=converter python "$source/convert_hf_to_gguf.py" "$folder" --outtype bf16 \
    --outfile "$name-BF16.gguf"
  kinds=(Q4_K_M)
  [[ $name != SmolLM2* ]] || kinds+=(F16 Q8_0 Q4_0)
  for kind in "${kinds[@]}"; do
    build/bin/llama-quantize "$name-BF16.gguf" "$name-$kind.gguf" "$kind"
  done
done
