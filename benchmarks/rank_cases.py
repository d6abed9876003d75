"""The layouts and the faults that `ranks` runs."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    arguments: list[str]
    environ: dict[str, str] = {}  # noqa: RUF012 (Nothing changes it.)
    with_stock: bool = True
    draft: str = ""
    nodes: int = 1
    broken_node: int | None = None
    """The node whose DeepGEMM gives wrong numbers."""
    recaptures: bool = False
    release: str = "0.5.12"
    patience_s: int = 0
    """How long to wait for stock, where it is expected to hang."""


BF16, FP8 = "deepseek-3", "deepseek-3-fp8"

# Ranks on one GPU see each other take memory, and custom all-reduce spins while its peer sleeps.
_SHARING = ["--disable-custom-all-reduce", "--cuda-graph-max-bs=2"]
_UNFUSED = [*_SHARING, "--enforce-disable-flashinfer-allreduce-fusion"]
_DECODE = [*_UNFUSED, "--disable-piecewise-cuda-graph"]
_PREFILL = [*_UNFUSED, "--enforce-piecewise-cuda-graph", "--piecewise-cuda-graph-tokens", "8", "48"]
_FUSED = [*_SHARING, "--enable-flashinfer-allreduce-fusion", "--disable-piecewise-cuda-graph"]
_COMPILED = ["--enable-torch-compile", "--torch-compile-max-bs=1", "--cuda-graph-max-bs=1"]
_DRAFT = [
    "--speculative-algorithm=STANDALONE",
    "--speculative-num-steps=2",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=3",
]
_DEADLINE = {"SGLFIX_FUSION_TIMEOUT_SECONDS": "25"}

CASES = {
    "ep-compiled": Case(BF16, ["--tp=2", "--ep=2", *_DECODE, *_COMPILED[:-1]]),
    "ep-compiled-first": Case(BF16, ["--tp=2", "--ep=2", *_DECODE, *_COMPILED]),
    "tp-compiled-fp8": Case(FP8, ["--tp=2", *_DECODE, *_COMPILED], with_stock=False),
    "tp-eager": Case(BF16, ["--tp=2", *_DECODE, "--disable-cuda-graph"]),
    "tp-fp8": Case(FP8, ["--tp=2", *_DECODE]),
    "tp-prefill-graphs": Case(BF16, ["--tp=2", *_PREFILL]),
    "ep-fp8": Case(FP8, ["--tp=2", "--ep=2", *_DECODE]),
    "dp-attention-fp8": Case(FP8, ["--tp=2", "--dp=2", "--enable-dp-attention", *_DECODE]),
    "pp-fp8": Case(FP8, ["--pp-size=2", *_DECODE]),
    "draft-fp8": Case(
        "small-llama-fp8", ["--tp=2", *_DRAFT, *_DECODE], draft="draft-fp8", with_stock=False
    ),
    "llama-fp8": Case("small-llama-fp8", ["--tp=2", *_DECODE]),
    "nodes-fp8": Case(FP8, ["--tp=2", *_DECODE], nodes=2),
    "nodes-prefill-graphs": Case("qwen3-moe", ["--tp=2", *_UNFUSED, *_PREFILL[-3:]], nodes=2),
    "fault-deepgemm": Case(FP8, ["--tp=2", *_DECODE], nodes=2, broken_node=1),
    "fault-slow-load": Case(BF16, ["--tp=2", *_DECODE], {"RANK_FAULT": "1:slow-load"}),
    "fault-recapture": Case(BF16, ["--tp=2", *_DECODE], recaptures=True),
    "fused-tp": Case(BF16, ["--tp=2", *_FUSED]),
    "fused-ep-and-tp": Case(BF16, ["--tp=4", "--ep=2", *_FUSED]),
    "fused-ep-and-tp-prefill-graphs": Case(
        BF16, ["--tp=4", "--ep=2", *_FUSED[:-1], *_PREFILL[-4:]], with_stock=False
    ),
    "fused-fails-everywhere": Case(
        BF16, ["--tp=2", *_FUSED], {"RANK_FAULT": "all:workspace-fails"}
    ),
    # 0.5.10 creates the workspace in the first fused call, after SGLang has chosen to make it.
    **{
        f"late-failure-{name}": Case(
            BF16,
            ["--tp=2", *_FUSED, *more],
            {"RANK_FAULT": "all:workspace-fails"},
            release="0.5.10",
        )
        for name, more in {
            "compiled": _COMPILED,
            "eager": ["--disable-cuda-graph", "--skip-server-warmup"],
        }.items()
    },
    # The first size runs eagerly and is too large to fuse, so the first fused call is traced.
    "late-failure-prefill-graphs": Case(
        FP8,
        ["--tp=2", *_FUSED[:-1], "--disable-cuda-graph", *_PREFILL[-4:-2], "2304", "48"],
        {"RANK_FAULT": "all:workspace-fails"},
        release="0.5.10",
    ),
    **{
        f"fused-{fault}": Case(
            BF16, ["--tp=2", *_FUSED], {"RANK_FAULT": f"1:{fault}", **_DEADLINE}, patience_s=140
        )
        for fault in ("workspace-fails", "workspace-hangs")
    },
}
