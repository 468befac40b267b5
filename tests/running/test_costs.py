"""Compiling for an H100, which need not be there."""

import importlib
import importlib.util
import itertools
import json
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from hlosum.dialects import compat, hlo
from hlosum.formats import log
from hlosum.formats.options import Options
from hlosum.formats.sites import Skip
from hlosum.gpu_runtime import platforms
from hlosum.running import costs
from hlosum.running.modules import Runner
from hlosum.running.program import compile_plain
from samples import mlp
from tests.conftest import ROOT
from tests.gpu_runtime.test_corners import CASES

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda-compile extra"
    ),
]
NEWEST = jax.__version_info__ >= (0, 12)
SAMPLES = [
    pytest.param("mlp", marks=pytest.mark.core),
    "rnn",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("convnet", "transformer")),
]


def for_cuda(function, arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()


def sample(name):
    return for_cuda(*importlib.import_module(f"samples.{name}").build())


@pytest.mark.parametrize("name", SAMPLES)
def test_the_kernel_level_keeps_the_kernels_the_graphs_and_the_memory(name):
    found = costs.for_gpu(sample(name), "h100", Options("kernel"))
    kept = [launch for launch in found.after.launches if not launch.is_ours]
    names = ([re.sub(r"_\d+$", "", x.name) for x in each] for each in (kept, found.before.launches))
    assert next(names) == next(names)
    assert len(kept) < len(found.after.launches) <= (1.5 if name != "rnn" else 2) * len(kept)
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (found.before.launches, kept)), strict=True):
        assert a.graph is None or a.graph != b.graph or c.graph == d.graph is not None
    # A run of kernels that was too short for XLA to make a graph of may now be long enough.
    if name != "rnn" and (name != "convnet" or NEWEST):
        assert found.after.figures()["cuda_graphs"] <= found.before.figures()["cuda_graphs"]
    plans = found.log_bytes // 2  # the calls' constant operands
    assert found.after.peak_bytes <= 1.05 * found.before.peak_bytes + found.log_bytes + plans


@pytest.mark.parametrize("name", SAMPLES)
def test_the_op_level_never_copies_the_log(name):
    program = Runner(sample(name), None, devices=platforms.absent_gpus("h100")).program(Options())
    ops = list(hlo.Module(compat.compiled_hlo(program.executable)).scheduled())
    on_log = [
        op for op in ops if list(op.shape.dimensions) == [program.table.log_rows, log.CURRENT.words]
    ]
    writers = [op.custom_call_target or op.opcode for op in on_log if op.opcode not in hlo.FREE]
    assert writers.count("__gpu$xla.gpu.ptx") == len(writers) - 1 > 0


def test_a_stack_that_the_gpu_updates_on_the_side_is_read_in_windows():
    def stack(x):
        return lax.scan(lambda h, _: (jnp.tanh(h @ x),) * 2, x, length=100)[1]

    module = for_cuda(stack, [np.ones((64, 64), np.float32)])
    table = (
        Runner(module, None, devices=platforms.absent_gpus("h100")).program(Options("kernel")).table
    )
    in_loop = {site.shape for site in table.sites if site.has_records and site.loop >= 0}
    assert (1, 64, 64) in in_loop and (100, 64, 64) not in in_loop


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_eight_gpus_gather_nothing_and_keep_their_collectives_apart(level):
    function, (params, x, labels) = mlp.build()
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, labels = jax.device_put((x, labels), NamedSharding(mesh, P("data")))
    runner = Runner(
        for_cuda(function, (params, x, labels)), None, devices=platforms.absent_gpus("h100", 8)
    )
    texts = (
        compile_plain(runner.lowering).as_text(),
        runner.program(Options(level)).executable.as_text(),
    )
    assert "all-reduce" in texts[0] and not any("all-gather" in text for text in texts)
    if level == "kernel":
        plain, traced = (
            re.findall(r"%([a-z_-]+)\S* = .* (?:all-|async-|fusion\()", text) for text in texts
        )
        kept = [name for name in traced if not name.startswith("hlosum")]
        assert kept == plain if NEWEST else sorted(kept) == sorted(plain)


def test_compile_prints_before_and_after(cli):
    arguments = "compile", ROOT / "samples/mlir/mlp.mlir", "--gpu", "h100", "--level", "kernel"
    figures = json.loads(cli(*arguments, "--json").out)
    assert figures["after"]["kernels"] == figures["before"]["kernels"] > 0
    assert re.search(
        rf"peak memory, bytes +{figures['before']['peak_bytes']:,} ", cli(*arguments).out
    )
    assert cli(*arguments[:2], "--gpu", "abacus")[::2] == (
        2,
        "hlosum: unknown GPU 'abacus': choose from h100\n",
    )


def test_compile_needs_no_environment_variable(python):
    module = ROOT / "samples/mlir/mlp.mlir"
    ran = python("-m", "hlosum", "compile", module, env={"JAX_PLATFORMS": ""})
    assert (ran.returncode, ran.stderr) == (0, "") and "CUDA graphs" in ran.stdout


def deep(x):
    for _ in range(4):
        x = jax.nn.gelu(x - x.mean(0))
    return x.sum()


@pytest.mark.parametrize(
    ("size", "given"), [(512, {}), (4096, {"xla_disable_hlo_passes": "cse"})], ids=["staged", "not"]
)
def test_the_op_level_does_not_keep_every_value_in_memory(size, given):
    module = for_cuda(jax.grad(deep), [jax.ShapeDtypeStruct((size, size), jnp.float32)])
    found = costs.for_gpu(module, "h100", Options(), compiler_options=given)
    assert found.after.peak_bytes < found.read_bytes / 3


@pytest.mark.parametrize("name", ["mlp", pytest.param("transformer", marks=pytest.mark.slow)])
def test_the_op_level_adds_few_launches(name):
    found = costs.for_gpu(sample(name), "h100", Options())
    assert len(found.after.launches) <= 2.5 * len(found.before.launches)


def kernel_level(function, arguments, **compiler_options):
    """The table, and the kernels of the compiled program that are not hlosum's."""
    runner = Runner(for_cuda(function, arguments), None, devices=platforms.absent_gpus("h100"))
    program = runner.program(Options("kernel"), compiler_options)
    ops = hlo.Module(compat.compiled_hlo(program.executable)).scheduled()
    return program.table, [x for x in ops if x.opcode not in hlo.FREE and "hlosum" not in x.name]


@pytest.mark.core
def test_kernels_that_xla_repeats_after_the_pass_are_listed():
    def loss(x):
        for _ in range(4):
            x = jnp.tanh(jnp.exp(x) @ x)
        return x.sum()

    big = [np.ones((2048, 2048), np.float32)]
    table, kernels = kernel_level(jax.grad(loss), big, xla_gpu_memory_limit_slop_factor=0)
    repeats = [site for site in table.sites if site.skip == Skip.RECOMPUTED]
    assert repeats and all(site.origin.file == __file__ and site.operands for site in repeats)
    assert {op.name for op in kernels} <= {site.origin.op for site in table.sites}


@pytest.mark.core
def test_a_buffer_in_host_memory_is_not_zeroed_by_a_device_kernel():
    case = CASES["remat_offload"]
    _, kernels = kernel_level(case.function, case.arguments())
    on_host = [op for op in kernels if hlo.on_host(op.shape)]
    assert "AllocateBuffer" in [op.custom_call_target for op in on_host]


@pytest.mark.skipif(not NEWEST, reason="this XLA has no such fusion")
def test_each_phase_of_a_cluster_is_recorded_at_its_own_line():
    def phases(x):
        first = jnp.exp(x * jnp.tanh(x).sum(0)).max(1)
        return (x * first[:, None]).sum(0)

    arguments = [np.ones((64, 64), np.float32)]
    table, _ = kernel_level(phases, arguments)
    results = [site for site in table.sites if site.origin.op.startswith("phased_block_cluster")]
    assert [(site.skip, site.origin.text[:6]) for site in results] == [
        ("", "first "),
        ("", "return"),
    ]


@pytest.mark.parametrize(
    ("version", "name"),
    [("cuda 13000", "cuda"), ("rocm 70100", "rocm"), ("oneapi 2025", "oneapi"), ("other", "gpu")],
)
def test_only_a_cuda_gpu_gets_the_cuda_kernels(version, name):
    device = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version=version))
    assert platforms.platform_of(device) == name
