"""SGLang's own loader and layers, on the simulated GPU."""

import pytest
from support import SimulatedGpu, cpu_evidence, of_kind, slow

pytestmark = pytest.mark.sglang


@pytest.mark.parametrize(("toggle", "model_gib"), [("off", 15), ("auto", 15), slow("auto", 1)])
@pytest.mark.parametrize("release", cpu_evidence("pinned-weights", "pageable-copies"))
def test_a_ranks_slices_go_through_bounded_buffers(release, toggle, model_gib, models, tmp_path):
    gpu = SimulatedGpu(release, tmp_path, SGLFIX_PINNED_WEIGHTS=toggle)
    outcome = gpu.scenario("load_slices", models["llama"], model_gib)
    assert outcome["result"] == {"right": [True] * 3, "torch_is_untouched": True}
    sizes = [each["bytes"] for each in of_kind(gpu.take_events(), "async-copy")]
    assert sum(sizes) == (7002 * 5002 * 4 if (toggle, model_gib) == ("auto", 15) else 0)
    assert all(each <= 64 << 20 for each in sizes)
