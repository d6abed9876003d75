"""The fixes for a slow start leave stock's server, on a real GPU."""

import pytest
from test_gpu import measured

from benchmarks.other_starts import CASES

pytestmark = pytest.mark.gpu


def test_other_models_layouts_and_entry_points_answer_as_stock_does(tmp_path):
    results = measured("other-starts", tmp_path)
    for name, result in ((name, results[name]) for name in CASES):
        assert "error" not in result, result
        stock, fixed = result["stock"], result["sglfix"]
        assert result["same_tokens"] and result["distinct_tokens"] > 1, name
        assert result["largest_logprob_gap"] == 0, name
        assert fixed["graphed_prefills"] == stock["graphed_prefills"], name
        assert ("sizes captured" in fixed["actions"]) == (stock["graphed_prefills"] > 0), name
        assert fixed["actions"]["warm-ups left out"], name
    assert results["TP 2"]["sglfix"]["actions"]["loads staged"]
