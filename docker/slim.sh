#!/bin/sh
# Takes out of a virtual environment what the service never uses: tests, headers, programs and symbols.
set -eu
python="$1/bin/python"
"$python" -m pip uninstall --quiet --yes pip
cd "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"

rm -rf torch/include torch/share torch/test torch/testing/_internal/opinfo torch/testing/_internal/distributed
rm -f torch/lib/*test*.so torch_mlir/_mlir_libs/torch-mlir-opt
rm -rf ray/jars ray/rllib ray/dashboard/client
# PyTorch checks on import that this one program is there.
find torch/bin -type f ! -name torch_shm_manager -delete
find numpy sympy networkx mpmath -type d -name tests -prune -exec rm -rf {} +
strip --strip-unneeded torch/lib/libtorch_*.so torch_mlir/_mlir_libs/lib*.so* llvmlite/binding/*.so

# The service cannot write here, so it would otherwise compile PyTorch's Python at every start.
# A few of PyTorch's files are for a later Python, and do not compile.
"$python" -m compileall -qq -j 0 . || true
"$python" -c 'import llvmlite.binding, torchkiln.service.main, torchkiln.service.worker.tasks'
