import jax
import pytest

import hlosum
from tests.random_functions import bits, random_function
from tests.random_modules import RandomModule

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")
CONTROL = {"argument", "stablehlo.while", "stablehlo.case", "stablehlo.if"}


def seeds(core, quick, total):
    marks = [pytest.mark.core] * core + [()] * (quick - core) + [pytest.mark.slow] * (total - quick)
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("how", [{"strict": True}, {"strict": True, "lower": "portable"}])
@pytest.mark.parametrize("seed", seeds(2, 3, 12))
def test_strict_records_are_those_of_an_op_by_op_evaluation(seed, how):
    module = RandomModule(seed)
    result, expected = module.evaluate()
    (output,), trace = hlosum.run(module.text, module.inputs, **how)
    assert output.tobytes() == result.tobytes()
    assert trace.complete
    seen = [(r.line, r.iteration, r.checksum) for r in trace.records if r.op not in CONTROL]
    assert seen == expected


@pytest.mark.parametrize("seed", seeds(1, 5, 30))
def test_derived_and_viewed_records_are_the_portable_lowerings(seed):
    module = RandomModule(seed)
    module.text = module.text.replace("stablehlo.multiply", "stablehlo.minimum")  # no FMA
    records = hlosum.run(module.text, module.inputs)[1].records
    assert records == hlosum.run(module.text, module.inputs, strict=True)[1].records


@pytest.mark.parametrize("seed", seeds(4, 12, 200))
def test_kernel_level_keeps_every_bit(seed):
    function, arguments, donated = random_function(seed)
    plain = jax.jit(function, donate_argnums=donated)(*jax.device_put(arguments))
    traced = hlosum.trace(function, level="kernel", donate_argnums=donated)
    outputs, trace = traced(*jax.device_put(arguments))
    assert bits(outputs) == bits(plain)
    assert trace.complete
    logged = {record.site: record.checksum for record in trace.records}
    for record in trace.records:
        if record.op == "argument":
            assert record.checksum == hlosum.checksum(arguments["ab".index(record.name)])
    for site, output in zip(trace.tables[0].results, outputs, strict=True):
        assert logged.get(site, hlosum.checksum(output)) == hlosum.checksum(output)
