"""The node cases of the installed `onnx` package."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest
import support
from onnx_graphs import onnx

import matmill as mm

SHARDS = 2
#: Their expected values are the draws of another generator.
RANDOM = {"Bernoulli", "RandomUniformLike"}


@cache
def numeric_cases():
    from onnx.backend.test.case.node import collect_testcases

    def is_numeric(port):
        return port.type.tensor_type.elem_type not in (0, onnx.TensorProto.STRING)

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [x for x in cases if all(map(is_numeric, [*x.model.graph.input, *x.model.graph.output]))]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def outcome_of(case):
    content, operators = case.model.SerializeToString(), {x.op_type for x in case.model.graph.node}
    ((inputs, outputs),) = case.data_sets
    try:
        session = mm.onnx.InferenceSession(content)
        feed = {x.name: as_array(y) for x, y in zip(session.get_inputs(), inputs, strict=True)}
        results = session.run(None, feed)
    except NotImplementedError as error:
        return "refused" if any(name in str(error) for name in operators) else repr(error)
    for result, expected in zip(results, map(as_array, outputs), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case.name
        if expected.dtype.kind in "iub" and not operators & RANDOM:
            np.testing.assert_array_equal(result, expected, case.name)
        elif not operators & RANDOM:
            # The expected halves were rounded after every step, and are off by a few units.
            rtol = max(case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(result.dtype.name, 0))
            pair = (x.astype(complex) for x in (result, expected))
            np.testing.assert_allclose(*pair, rtol, case.atol, err_msg=case.name)
    return "in onnx.reference" if session._description.rare else "native"


@pytest.mark.parametrize("shard", range(SHARDS))
def test_most_pass_and_none_is_wrong(shard):
    cases = numeric_cases()[shard :: SHARDS * (13 if support.is_quick else 1)]
    counts = Counter(map(outcome_of, cases))
    assert counts.keys() <= {"native", "in onnx.reference", "refused"}
    assert counts["refused"] <= 0.05 * len(cases)
    assert counts["native"] >= 0.8 * len(cases)
