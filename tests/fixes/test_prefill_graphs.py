"""A whole server with SGLang's default prefill graphs, on the simulated GPU."""

import pytest
from support import SimulatedGpu, cpu_evidence, of_kind, off_and_on

pytestmark = pytest.mark.sglang
SIZES, LAYERS = (4, 8, 16), 2


@off_and_on
@pytest.mark.parametrize("release", cpu_evidence("prefill-graphs", "prefill-runner"))
def test_the_same_graphs_are_captured_without_a_trace(release, toggle, models, tmp_path):
    gpu = SimulatedGpu(
        release, tmp_path, SGLFIX_PREFILL_GRAPHS=toggle, SIMULATED_GPU_HAS_PREFILL_GRAPHS="1"
    )
    sizes = "--piecewise-cuda-graph-tokens", *map(str, SIZES)
    with gpu.serving(models["llama"], None, *sizes, "--disable-cuda-graph") as server:
        start = gpu.take_events()
        server.generate(1, input_ids=[7] * 5)
        request = gpu.take_events()
    assert len(of_kind(start, "capture")) == len(SIZES) * (LAYERS + 1)
    assert not any(each["in_capture"] for each in of_kind(start, "attention"))
    traced = [each for each in of_kind(start, "compile") if each["function"] == "forward"]
    assert bool(traced) == (toggle == "off")
    # Five tokens replay the graphs of eight, and attention runs between them.
    assert [each["tokens"] for each in of_kind(request, "attention")] == [8] * LAYERS
    assert len(of_kind(request, "replay")) == LAYERS + 1
