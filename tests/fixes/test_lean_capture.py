"""A whole server's graphs, on the simulated GPU."""

import pytest
from support import SimulatedGpu, cpu_evidence, of_kind, off_and_on, ran_on_cpu

pytestmark = pytest.mark.sglang
NO_REQUEST = "--skip-server-warmup"


def assert_three_sizes_are_warmed_up(events, toggle):
    forwards = [each["in_capture"] for each in of_kind(events, "forward")]
    first = [False, False, True]
    later = first if toggle == "off" else first[1:]
    assert forwards[-len(first + later * 2) :] == first + later * 2


@off_and_on
@pytest.mark.parametrize("release", cpu_evidence("lean-capture", "second-warm-up"))
def test_later_sizes_warm_up_once_and_the_imports_stay_frozen(release, toggle, models, tmp_path):
    gpu = SimulatedGpu(release, tmp_path, SGLFIX_LEAN_CAPTURE=toggle, SIMULATED_GPU_WATCHES="1")
    with gpu.serving(models["llama"], 4, NO_REQUEST):
        events = gpu.take_events()
    assert_three_sizes_are_warmed_up(events, toggle)
    assert len(of_kind(events, "capture")) == 3
    assert bool(of_kind(events, "unfreeze")) == (toggle == "off")


@pytest.mark.slow
@off_and_on
@pytest.mark.parametrize("release", ran_on_cpu("lean-capture", "second-prefill-warm-up"))
def test_later_breakable_prefill_sizes_warm_up_once(release, toggle, models, tmp_path):
    gpu = SimulatedGpu(release, tmp_path, SGLFIX_LEAN_CAPTURE=toggle, SIMULATED_GPU_WATCHES="1")
    graphs = "--cuda-graph-backend-prefill=breakable", "--cuda-graph-bs-prefill", "4", "8", "16"
    with gpu.serving(models["llama"], None, *graphs, "--disable-decode-cuda-graph", NO_REQUEST):
        assert_three_sizes_are_warmed_up(gpu.take_events(), toggle)
