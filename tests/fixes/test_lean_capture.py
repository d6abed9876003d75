"""A whole server's decode graphs, on the simulated GPU."""

import pytest
from support import SimulatedGpu, cpu_evidence, of_kind, off_and_on

pytestmark = pytest.mark.sglang


@off_and_on
@pytest.mark.parametrize("release", cpu_evidence("lean-capture", "second-warm-up"))
def test_later_sizes_warm_up_once_and_the_imports_stay_frozen(release, toggle, models, tmp_path):
    gpu = SimulatedGpu(release, tmp_path, SGLFIX_LEAN_CAPTURE=toggle, SIMULATED_GPU_WATCHES="1")
    with gpu.serving(models["llama"], 4, "--skip-server-warmup"):
        events = gpu.take_events()
    forwards = [each["in_capture"] for each in of_kind(events, "forward")]
    first = [False, False, True]
    later = first if toggle == "off" else first[1:]
    assert forwards[-len(first + later * 2) :] == first + later * 2
    assert len(of_kind(events, "capture")) == 3
    assert bool(of_kind(events, "unfreeze")) == (toggle == "off")
