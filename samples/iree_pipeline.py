"""Run a module under IREE and under XLA, and find the first op at which they differ.

    python -m samples.iree_pipeline samples/mlir/rnn.mlir

IREE knows nothing of hlosum: the portable lowering is plain StableHLO, with one more result.
It needs `pip install iree-base-compiler iree-base-runtime`.
"""

import argparse
import sys
from collections.abc import Sequence

import iree.compiler
import iree.runtime
import numpy as np

import hlosum
from hlosum.dialects.loading.read import Source, read
from hlosum.dialects.mlir import contract
from hlosum.running.modules import bind


def run_under_iree(module: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Compile a StableHLO module for this CPU, and call its `main`."""
    binary = iree.compiler.compile_str(
        module,
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"],
    )
    results = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")["main"](*inputs)
    return [
        result.to_host().copy() for result in (results if isinstance(results, tuple) else [results])
    ]


def trace_under_iree(module: Source, inputs: Sequence[np.ndarray]) -> hlosum.Trace:
    rewritten = hlosum.instrument(module, lower="portable")
    *_, log = run_under_iree(str(rewritten), inputs)
    # A log may change how a program rounds, so the original's results have the last word.
    original = read(module)
    plain = None if contract.is_instrumented(original) else run_under_iree(str(original), inputs)
    return hlosum.decode(rewritten, log, plain=plain)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("module", help="a StableHLO file")
    parser.add_argument("--rtol", type=float, help="the relative error to let pass")
    options = parser.parse_args()

    module, inputs = bind(read(options.module), None, "cpu")
    _, under_xla = hlosum.run(module, inputs)
    report = hlosum.diff(under_xla, trace_under_iree(module, inputs), rtol=options.rtol)
    print(report)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
