"""Whether a launch will reach the code that each fix mends. None means that it may."""

from collections.abc import Callable
from typing import NamedTuple

from sglfix.preflight.launch import Launch

Answer = bool | None


class Exercise(NamedTuple):
    exercised: Answer
    exercised_when: str


def exercise(launch: Launch, fix: str) -> Exercise:
    when, test = _CONDITIONS.get(fix, ("", lambda _: None))
    if not launch.binds(fix):
        return Exercise(False, when)
    return Exercise(test(launch) if launch.is_certain else None, when)


def _any(answers: list[Answer]) -> Answer:
    return True if True in answers else None if None in answers else False


def _capture_state(launch: Launch) -> Answer:
    if not launch.compiles:
        return False
    given, model = launch.arguments, launch.model
    records = given.has(
        "--expert-distribution-recorder-mode",
        "--enable-eplb",
        "--enable-expert-distribution-metrics",
    )
    is_plain = model and not model.is_quantised and not given.has("--quantization")
    by_defect = {
        "deepseek-attention": model and model.has_latent_attention,
        "ernie-moe": model and model.architecture.startswith("Ernie4_5_VLMoe"),
        "expert-recorder": records and (model is None or model.has_experts),
        "moe-scale": model and model.scales_experts and is_plain,
    }
    return _any([by_defect.get(each) for each in launch.decisions["capture-state"].defects])


def _capture_errors(launch: Launch) -> Answer:
    # Whether prefill is captured depends on the release and the model.
    return launch.captures("decode") or (None if launch.captures("prefill") else False)


def _fusion_probe(launch: Launch) -> Answer:
    given = launch.arguments
    is_off = given.has("--enforce-disable-flashinfer-allreduce-fusion")
    if is_off or launch.tp_size == 1 or not launch.may_use_cuda:
        return False
    if given.has("--enable-flashinfer-allreduce-fusion", "--flashinfer-allreduce-fusion-backend"):
        return True
    return None  # SGLang turns it on by itself for some models and GPUs.


def _rdma_mapping(launch: Launch) -> Answer:
    if not launch.arguments.has("--disaggregation-ib-device"):
        return False
    return launch.transfer_backend == "mooncake" or None


_DEEPGEMM = "a block-FP8 or sparse-attention model on Hopper or Blackwell"
_CONDITIONS: dict[str, tuple[str, Callable[[Launch], Answer]]] = {
    "capture-errors": ("CUDA graphs", _capture_errors),
    "capture-state": ("--enable-torch-compile on an affected MoE model", _capture_state),
    "deepgemm-guard": (_DEEPGEMM, lambda launch: launch.uses_deepgemm),
    "deepgemm-warmup": (_DEEPGEMM, lambda launch: launch.uses_deepgemm),
    "fusion-probe": ("all-reduce fusion over several ranks", _fusion_probe),
    "graph-eviction": (
        "a request for hidden states, or a weight update, that recaptures",
        lambda launch: None if launch.captures("decode") else False,
    ),
    "load-timeout": ("several tensor-parallel ranks", lambda launch: launch.tp_size > 1),
    "orphaned-workers": ("SIGTERM while the workers import SGLang", lambda _: None),
    "rdma-mapping": ("--disaggregation-ib-device", _rdma_mapping),
}
