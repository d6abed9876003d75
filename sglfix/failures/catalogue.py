"""Every known failure. The first entry that matches counts, so narrow ones come first."""

from sglfix.failures.failure import Failure, Signature
from sglfix.failures.phases import DEEPGEMM_WARMUP, SERVING

__all__ = ["FAILURES", "Failure"]

_STARTING = f"(?!{SERVING})"
_GPU_FULL = (
    r"(?:CUDA|Cuda|HIP).{0,200}out of memory|torch\.(?:cuda\.)?OutOfMemoryError|ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|CUBLAS_STATUS_ALLOC_FAILED"
)
_BAD_ADDRESS = r"illegal memory access|ILLEGAL_ADDRESS|cudaErrorIllegalAddress"
_NOT_CAPTURABLE = (
    r"not permitted when stream is capturing|cudaErrorStreamCaptureUnsupported"
    r"|Cannot (?:call|copy) .{0,80} during CUDA graph capture"
)
# Frames of the compiler at work. `eval_frame` is not one: all compiled code runs under it.
_COMPILING = (
    r"_dynamo/(?:convert_frame|output_graph|symbolic_convert)|_inductor/compile_fx"
    r"|InternalTorchDynamoError|BackendCompilerFailed|InductorError"
)
_CAPTURING = r"graph_runner\.py|Capture .{0,30}graph failed"
_PREFILL_GRAPH = (
    r"(?:piecewise|prefill|breakable)_cuda_graph|Piecewise CUDA Graph failed|prefill CUDA graph"
)
_IN_DEEPGEMM = r"/deep_?gemm(?:_wrapper)?/"
_IN_EXPERTS = r"grouped_|moe_runner/deep_gemm|mega_moe"
_FUSION = r"flashinfer_comm_fusion|allreduce_fusion|allreduce_residual_rmsnorm"
_WORKSPACE_FAILED = r"Failed to initialize FlashInfer workspace(?!.*sglfix's probe)"
_NONE_HAS_NO_VIEW = r"'NoneType' object has no attribute 'view'"
_JIT = r"(?i)\.cache/|jit|ninja|/ld:|triton|inductor|deep_?gemm|flashinfer|tvm.ffi"
_TIMED_OUT = (
    r"Watchdog caught collective operation timeout|[Ww]atchdog timeout \(|DistStoreError"
    r"|(?:c10d|gloo|[Ss]ocket|wait).{0,200}(?:[Tt]imed out|[Tt]imeout)|Timed out waiting \d+ms"
    r"|DeepEP.{0,20}timeout"
)
_WITHOUT_GRAPHS = (
    "Starting with {no_decode_graph} avoids decode graphs, and slows decoding a lot.",
    "Starting with {no_prefill_graph} avoids prefill graphs.",
)
_FIND_THE_KERNEL = (
    "CUDA reports such a fault late, so start once with CUDA_LAUNCH_BLOCKING=1 to find the kernel."
)
_MOVE_CACHES = (
    "The caches are in ~/.cache and ~/.triton by default.",
    "{deepgemm_cache} moves DeepGEMM's.",
)


def _sglang(*numbers: int) -> str:
    return ", ".join(f"sgl-project/sglang#{number}" for number in numbers)


_OF_SGLFIX = (
    Failure(
        "fusion-deadline",
        (Signature(r"all-reduce fusion workspace is not ready after"),),
        "sglfix stopped the server, as the all-reduce fusion workspace was not ready in time.",
        (
            "Start with {no_fusion}.",
            "If FlashInfer was still building its kernels, raise SGLFIX_FUSION_TIMEOUT_SECONDS.",
        ),
        fix="fusion-probe",
        upstream=_sglang(29073),
        role="lasting",
    ),
    Failure(
        "load-deadline",
        (Signature(r"ranks were still loading after"),),
        "Some ranks were still loading weights when sglfix's limit for the load barrier passed.",
        (
            "Look in those ranks' logs for an error. If their storage is only slow, raise "
            "SGLFIX_LOAD_TIMEOUT_SECONDS.",
        ),
        fix="load-timeout",
        upstream=_sglang(39629),
        role="effect",
    ),
    Failure(
        "sglfix-refused",
        (Signature(r"sglfix refuses to start|\[sglfix\] refusing to start"),),
        "sglfix refused to start the server.",
        ("Its message gives the reason. `sglfix doctor` shows each fix's decision.",),
        role="lasting",
    ),
)

_OF_MEMORY = (
    Failure(
        "recapture-out-of-memory",
        (
            Signature(_GPU_FULL, near=r"in recapture_if_needed"),
            Signature(
                _GPU_FULL,
                near=r"(?s)in update_weights_from_disk.{0,4000}"
                r"in init_(?:device_graphs|decode_cuda_graph)",
            ),
        ),
        "GPU memory ran out while a running server recaptured its CUDA graphs. Each recapture, "
        "after a change of return_hidden_states or a weight update, leaks memory.",
        (
            "Give all requests the same return_hidden_states, and update weights without "
            "recapture_cuda_graph.",
            "A lower {decode_batch} shrinks the leak.",
        ),
        fix="graph-eviction",
        upstream=_sglang(6440, 29384),
    ),
    Failure(
        "fusion-workspace-failed",
        (
            Signature(_WORKSPACE_FAILED, unless="cudaErrorInsufficientDriver"),
            Signature(_TIMED_OUT, after=_WORKSPACE_FAILED),
        ),
        "A rank could not create its all-reduce fusion workspace, for which the others wait.",
        ("Start with {no_fusion}.",),
        fix="fusion-probe",
        upstream=_sglang(24172),
        role="survivable",
    ),
    Failure(
        "capture-out-of-memory",
        (Signature(_GPU_FULL, near=f"{_CAPTURING}|{_PREFILL_GRAPH}", phase=_STARTING),),
        "GPU memory ran out during CUDA graph capture.",
        (
            "Lower --mem-fraction-static, or {decode_batch}.",
            "For prefill graphs, lower {prefill_tokens}.",
        ),
        upstream=_sglang(23769, 23602, 31204),
    ),
    Failure(
        "weights-do-not-fit",
        (
            Signature(_GPU_FULL, near=r"in load_model\b", phase=_STARTING),
            Signature(r"Not enough memory\. Please try to increase|leave no GPU memory for the KV"),
        ),
        "The model's weights leave no room in GPU memory.",
        (
            "Stop other processes on these GPUs, raise --tp-size, or use a quantised model. If "
            "only the KV cache lacks room, raise --mem-fraction-static.",
        ),
    ),
    Failure(
        "gpu-out-of-memory",
        (Signature(_GPU_FULL),),
        "GPU memory ran out.",
        ("Lower --mem-fraction-static, --chunked-prefill-size or --max-running-requests.",),
    ),
    Failure(
        "gpu-already-in-use",
        (Signature(r"memory capacity is unbalanced"),),
        "The GPUs differ in free memory, so another process is using some of them.",
        ("Find it with nvidia-smi and stop it, or choose other GPUs with --base-gpu-id.",),
        role="survivable",
    ),
    Failure(
        "host-out-of-memory",
        (
            Signature(
                r"OOMKilled|oom[-_]kill|[Oo]ut of memory: Killed process|task \d+: Out Of Memory"
                r"|node running low on memory|DefaultCPUAllocator: (?:can't allocate|not enough)"
                r"|^MemoryError|std::bad_alloc|Cannot allocate memory(?! \[)"
            ),
        ),
        "The host or the container ran out of main memory. This is not GPU memory.",
        ("Raise the container's or the job's memory limit, or run fewer processes on the host.",),
    ),
)

_OF_COMPILE_AND_CAPTURE = (
    Failure(
        "compile-in-capture",
        (
            Signature(_NOT_CAPTURABLE, near=_COMPILING),
            # Dynamo puts the name of the error that it caught into its own message.
            Signature(r"graph failed: RuntimeError: Cannot call CUDAGeneratorImpl::current_seed"),
        ),
        "torch.compile recompiles code inside a CUDA graph capture, which CUDA forbids.",
        ("Start without --enable-torch-compile.",),
        fix="capture-state",
        upstream=_sglang(6033, 6342),
    ),
    Failure(
        "call-illegal-in-capture",
        (Signature(_NOT_CAPTURABLE),),
        "The model made a call that is not permitted in a CUDA graph capture, such as a wait for "
        "the GPU. The innermost frames name it.",
        ("Start without --enable-torch-compile, if that is on.", *_WITHOUT_GRAPHS),
        upstream=_sglang(7918),
    ),
)

_OF_FUSION = (
    Failure(
        "fusion-returned-none",
        (
            Signature(_NONE_HAS_NO_VIEW, near=_FUSION),
            Signature(_NONE_HAS_NO_VIEW, after=_WORKSPACE_FAILED),
        ),
        "The all-reduce fusion workspace could not be created, and a compiled graph got None from "
        "the fused op.",
        ("Start with {no_fusion}.",),
        fix="fusion-probe",
        upstream=_sglang(20402),
    ),
    Failure(
        "fusion-rendezvous-hang",
        (
            Signature(
                f"^Thread |{_TIMED_OUT}",
                near=r"create_allreduce_fusion_workspace|ensure_workspace_initialized",
            ),
        ),
        "The start hangs in the rendezvous that creates the all-reduce fusion workspace.",
        ("Start with {no_fusion}.",),
        fix="fusion-probe",
        upstream=_sglang(29073, 24172),
        role="survivable",
    ),
    Failure(
        "fusion-kernel-fault",
        (Signature(_BAD_ADDRESS, near=r"trtllm_(?:mnnvl_)?allreduce_fusion"),),
        "FlashInfer's fused all-reduce kernel reported an illegal memory access.",
        ("Start with {no_fusion}.", _FIND_THE_KERNEL),
        upstream=_sglang(29485),
    ),
)

_OF_RDMA = (
    Failure(
        "rdma-protection-error",
        (Signature(r"(?:Process failed for slice|local_nic|mlx5).{0,400}local protection error"),),
        "An RDMA NIC could not reach GPU memory, typically as it is not under that GPU's PCIe "
        "switch. KV transfers fail, and the server may answer wrongly.",
        ("Give each GPU the nearest NICs that `sglfix topology` lists.", "Name them in {nics}."),
        fix="rdma-mapping",
        upstream=_sglang(8324),
        role="lasting",
    ),
    Failure(
        "rdma-map-rejected",
        (Signature(r"""(?:Duplicate|Invalid) IB devices specified: (?:\[')?(?:\{|\S*\.json)"""),),
        "SGLang's validator splits a JSON map of NICs on its commas, and so rejects a correct one.",
        ("Give a plain list of NICs, or use SGLang 0.5.13 or later.",),
        fix="rdma-mapping",
        upstream=_sglang(20241),
    ),
    Failure(
        "rdma-duplicate-nic",
        (Signature(r"Duplicate IB devices specified"),),
        "The list of RDMA NICs has a duplicate. SGLang's test fixture makes such a list when it "
        "maps absolute GPU ids to NICs.",
        ("Name each NIC once. `sglfix topology` lists each GPU's nearest.",),
        fix="rdma-mapping",
        upstream=_sglang(21303),
    ),
    Failure(
        "rdma-map-lacks-gpu",
        (Signature(r"No IB devices configured for GPU"),),
        "The map of NICs has no entry for a GPU. SGLang looks it up by visible index, even in a "
        "map of physical GPUs.",
        ("Key the map by visible GPU, as `sglfix topology` prints it.",),
        fix="rdma-mapping",
    ),
    Failure(
        "rdma-unknown-nic",
        (Signature(r"Invalid IB devices specified"),),
        "An RDMA NIC that was named does not exist on this host or in this container.",
        ("Use the names that `sglfix topology` lists.",),
    ),
    Failure(
        "unregistrable-gpu-memory",
        (Signature(r"Failed to register memory.{0,80}Bad address|memory registration failed"),),
        "GPU memory cannot be registered for RDMA. The allocator's expandable_segments causes "
        "this, and so does a missing nvidia_peermem module.",
        (
            "Take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF. If it "
            "is not there, run `modprobe nvidia_peermem` on the host.",
        ),
        upstream=f"{_sglang(6193)}, kvcache-ai/Mooncake#351",
    ),
    Failure(
        "kv-transfer-timeout",
        (Signature(r"timed out.{0,80}KVPoll\.(?:WaitingForInput|Bootstrapping)"),),
        "A KV transfer between prefill and decode timed out. The peer is down or overloaded, or "
        "the two sides' NICs do not reach each other.",
        (
            "Read the peer's log, and check each side's NICs with `sglfix topology`.",
            "If the peer is only slow, raise {transfer_wait}.",
        ),
        upstream=_sglang(39584),
        role="effect",
    ),
)

_OF_TOOLKIT = (
    Failure(
        "bindings-newer-than-driver",
        (
            Signature(
                r"cudaErrorInsufficientDriver|driver version is insufficient for CUDA runtime"
                r"|NVIDIA driver on your system is too old"
            ),
        ),
        "The CUDA runtime or the cuda-python bindings are newer than the NVIDIA driver.",
        (
            "Upgrade the driver, or install cuda-python and torch for the CUDA version that "
            "nvidia-smi shows.",
        ),
        upstream=_sglang(20402),
        role="survivable",
    ),
    Failure(
        "no-gpu",
        (
            Signature(
                r"No CUDA GPUs are available|Found no NVIDIA driver|no CUDA-capable device"
                r"|No accelerator \(.{0,80}available|invalid device ordinal|libcuda\.so\.1: cannot"
            ),
        ),
        "The server sees no GPU, or fewer than it was told to use.",
        ("Check the container's GPUs, CUDA_VISIBLE_DEVICES, --tp-size and --base-gpu-id.",),
    ),
    Failure(
        "missing-nvcc",
        (
            Signature(
                r"nvcc'?:? (?:command )?not found|(?:No such file|not find).{0,200}\bnvcc\b"
                r"|nvcc: No such file|exists\(nvcc_path\)|CUDA_HOME environment variable is not set"
                r"|Could not find CUDA installation"
            ),
            Signature(r"^AssertionError", near=r"in _?find_cuda_home"),
        ),
        "A kernel must be compiled at run time, and the CUDA compiler nvcc is missing.",
        ("Install the CUDA toolkit, or set CUDA_HOME to the folder that holds bin/nvcc.",),
        upstream=_sglang(13468, 5002),
    ),
    Failure(
        "jit-cache-on-nfs",
        (
            Signature(r"Stale file handle", near=_JIT, unless=r"safetensors|weight_utils"),
            Signature(r"File exists|EEXIST|Directory not empty", near=r"deep_?gemm"),
        ),
        "Several nodes race to build kernels in a JIT cache on a shared file system such as NFS.",
        (
            "Give each node a cache on its own disk, or fill the shared one from one node first.",
            *_MOVE_CACHES,
        ),
        upstream=_sglang(31347, 27604),
    ),
    Failure(
        "jit-cache-read-only",
        (
            Signature(
                r"Read-only file system|Permission denied",
                near=_JIT,
                unless=r"huggingface|safetensors",
            ),
        ),
        "A JIT cache cannot be written, so kernels cannot be built.",
        ("Mount a writable folder there, or set HOME to one.", *_MOVE_CACHES),
    ),
)

_OF_KERNELS = (
    Failure(
        "deepgemm-scale-assert",
        (
            Signature(r"smxx_layout\.cuh:\d+.{0,80}0x807fffff", phase=_STARTING),
            Signature(r"smxx_layout\.hpp.{0,20}719", near="ue8m0|0x807fffff", phase=_STARTING),
        ),
        "DeepGEMM's scale packing asserts that FP8 scales are powers of two, from sgl-deep-gemm "
        "0.1.4, and this model's are not.",
        ("Pin sgl-deep-gemm 0.1.3.", "Or set {no_deepgemm}."),
        fix="deepgemm-guard",
        upstream=_sglang(29993, 29954),
    ),
    Failure(
        "deepgemm-moe-layout",
        (Signature(r"Assertion.{0,200}layout\.hpp:\d+", near=_IN_EXPERTS),),
        "DeepGEMM's MoE runner does not take the layout of these experts' scales, as with MXFP4.",
        ("Use another MoE runner.", "Leave {moe_backend} out, or give it another value."),
        upstream=_sglang(39226),
    ),
    Failure(
        "deepgemm-illegal-address",
        (Signature(_BAD_ADDRESS, near=_IN_DEEPGEMM, unless=_IN_EXPERTS, phase=_STARTING),),
        "DeepGEMM reported an illegal memory address. On SGLang 0.5.12 with sparse attention, the "
        "likely source is its indexer, which reads past the end of a tensor.",
        (
            "On 0.5.12, move to 0.5.13 or later. Otherwise take the FP8 layers off DeepGEMM.",
            "{no_deepgemm} does that.",
            "So does {fp8_backend} with the value triton.",
        ),
        fix="deepgemm-guard",
        upstream=_sglang(25551, 26541),
    ),
    Failure(
        "deepep-dispatch-cap",
        (Signature(r"<= num_max_dispatch_tokens_per_rank"),),
        "A batch has more tokens than DeepEP's dispatch cap for a rank, which is 128 by default.",
        (
            "Lower {decode_batch} until it, times the number of draft tokens, fits the cap.",
            "Or raise the cap, up to 1024, with {dispatch_cap}.",
        ),
        upstream=_sglang(6017, 29942),
    ),
    Failure(
        "deepep-buffer",
        (Signature(r"deep_ep\.cpp:\d+.{0,40}invalid argument"),),
        "DeepEP could not set up its buffer. Its creation at the first capture is suspected.",
        ("Check that the ranks can map each other's GPU memory.", *_WITHOUT_GRAPHS),
        upstream=_sglang(29942),
    ),
    Failure(
        "prefill-graph-fault",
        (
            Signature(
                f"{_BAD_ADDRESS}|CUBLAS_STATUS_EXECUTION_FAILED|num_active_captures_",
                near=_PREFILL_GRAPH,
            ),
            Signature(r"num_active_captures_ > 0"),
        ),
        "A kernel or the allocator failed under the prefill (piecewise) CUDA graph, which recent "
        "releases turn on by default.",
        ("Turn the prefill graph off.", "For that, start with {no_prefill_graph}."),
        upstream=f"{_sglang(26715, 35437)}, flashinfer-ai/flashinfer#3427, ai-dynamo/dynamo#8609",
    ),
    Failure(
        "attention-kernel-fault",
        (Signature(_BAD_ADDRESS, near=r"runFmha|fmhaReduction|fmhaKernels"),),
        "FlashInfer's TensorRT-LLM attention kernel reported an illegal memory access.",
        ("Choose another --attention-backend, or use fewer draft tokens.", _FIND_THE_KERNEL),
        upstream="flashinfer-ai/flashinfer#3929",
    ),
    Failure(
        "moe-kernel-fault",
        (Signature(r"trtllm_(?:batched_gemm_runner|fused_moe\w*)\.cu:\d+"),),
        "FlashInfer's TensorRT-LLM MoE kernel failed.",
        ("Try the FlashInfer of the last build that worked.", "Or choose another {moe_backend}."),
        upstream=_sglang(25563, 26715),
    ),
    Failure(
        "illegal-address",
        (Signature(_BAD_ADDRESS),),
        "A GPU kernel made an illegal memory access. The log does not say which.",
        (_FIND_THE_KERNEL,),
    ),
    Failure(
        "compile-error",
        (Signature(r"InternalTorchDynamoError|BackendCompilerFailed|InductorError"),),
        "torch.compile could not compile the model.",
        (
            "Start without --enable-torch-compile.",
            "If that is off, start with {no_prefill_graph}, as prefill graphs may compile too.",
        ),
        upstream=_sglang(4968),
    ),
    # SGLang registers these buffers in a `finally`, so this also follows other errors.
    Failure(
        "custom-all-reduce-ipc",
        (Signature(r"custom_all_reduce\.cuh:\d+.{0,40}invalid argument"),),
        "Custom all-reduce could not share the graphs' buffers by CUDA IPC. Memory from the memory "
        "saver or from expandable_segments has no IPC handle.",
        ("Start with --disable-custom-all-reduce, or without --enable-memory-saver.",),
        upstream=_sglang(27948),
        role="effect",
    ),
)

_OF_CHECKPOINTS = (
    Failure(
        "checkpoint-wrong-process",
        (Signature(r"Could not \w+ on process ID.{0,20}OS call failed"),),
        "cuda-checkpoint could not reach some processes. It says this of one that has exited, and "
        "when it lacks permission.",
        ("Run `sglfix checkpoint PID` as the server's user. It picks the right processes.",),
        fix="checkpoint",
        upstream="NVIDIA/cuda-checkpoint#37",
        role="lasting",
    ),
    Failure(
        "checkpoint-restore-failed",
        (Signature(r"Could not restore on process ID.{0,20}invalid argument"),),
        "cuda-checkpoint could not restore a process, as happens to ranks that share GPU memory.",
        ("Restart the server, and checkpoint only servers that run on one GPU.",),
        upstream="NVIDIA/cuda-checkpoint#47",
        role="lasting",
    ),
)

_OF_THE_COMMAND = (
    Failure(
        "rejected-argument",
        (
            Signature(
                r"^[\w./ -]{1,80}: error: (?:unrecognized arguments|argument |ambiguous option"
                r"|the following arguments)"
            ),
            Signature(
                r"^(?:Value|Assertion)Error",
                near=r"in (?:prepare|check)_server_args|srt/arg_groups/",
                unless=r"/transformers/|huggingface_hub",
            ),
        ),
        "This SGLang release rejects an argument or a combination of arguments.",
        ("Flags change between releases: compare them with `python -m sglang.launch_server -h`.",),
        role="lasting",
    ),
    Failure(
        "port-in-use",
        (Signature(r"(?i)address already in use|EADDRINUSE|port.{0,30} is not available in \d"),),
        "A port that the server needs is in use, often by an earlier server that is still running.",
        (
            "Stop that process, or choose another --port or --dist-init-addr.",
            "{nccl_port} sets the port on which the ranks meet.",
        ),
    ),
    Failure(
        "model-not-found",
        (
            Signature(
                r"RepositoryNotFoundError|GatedRepoError|HFValidationError|LocalEntryNotFoundError"
                r"|Repo id must be in the form|is not a local folder and is not a valid model"
                r"|Cannot find any model weights"
            ),
        ),
        "The model is not at that path, or cannot be downloaded.",
        ("Check --model-path and the volume that holds it. A gated model needs HF_TOKEN.",),
    ),
    Failure(
        "disk-full",
        (Signature(r"No space left on device|Disk quota exceeded|creating shared memory segment"),),
        "A disk or /dev/shm is full.",
        ("Free the folder that the error names. For /dev/shm, give the container more of it.",),
    ),
)

# What the other processes say when one is slow or dead.
_OF_WAITING = (
    Failure(
        "load-barrier",
        (Signature(r"could finish the model loading, but there are other ranks"),),
        "Some ranks were still loading weights when SGLang's fixed limit for the load barrier "
        "passed. With no error from them, the cause is slow storage, and not memory.",
        ("Copy the weights to a local disk, or read them once on each node before the start.",),
        fix="load-timeout",
        upstream=_sglang(5457, 39629),
        role="effect",
    ),
    Failure(
        "deepgemm-slow-warmup",
        (Signature(_TIMED_OUT, phase=DEEPGEMM_WARMUP),),
        "The start ran out of time in DeepGEMM's warm-up, which can take 20 minutes.",
        (
            "Keep DeepGEMM's cache between starts, and give the start-up probe more time.",
            "Raise {dist_timeout}.",
            "{fast_warmup} shortens the warm-up.",
        ),
        fix="deepgemm-warmup",
        upstream=_sglang(9867, 32124, 29170),
        role="effect",
    ),
    Failure(
        "peer-timeout",
        (Signature(_TIMED_OUT),),
        "A rank timed out while it waited. That is a consequence: another rank died, hung or never "
        "joined, and this log does not say why.",
        ("Explain the other nodes' logs. If one still runs, `py-spy dump` shows where it is.",),
        role="effect",
    ),
    Failure(
        "peer-lost",
        (
            Signature(
                r"Connection (?:closed|reset) by (?:remote )?peer|remote process exited"
                r"|ncclRemoteError|Failed to recv, got 0 bytes|TCPStore.{0,80}(?:shut down|Broken)"
            ),
        ),
        "A rank lost its connection to another. That is a consequence, and this log does not say "
        "why the other one ended.",
        ("Explain the other nodes' logs.",),
        role="effect",
    ),
    Failure(
        "killed",
        (
            Signature(r"[Ee]xit code:? -9\b"),
            # After a worker's death, SGLang's launcher kills itself.
            Signature(
                r"(?i:exit ?code|exited with code)[:= ]+137\b|(?:^|\d |: )Killed(?:$|  )",
                after=r"(?is)\A(?!.*sigquit)",
            ),
        ),
        "A process was killed by SIGKILL. Most often the host or the container ran out of main "
        "memory; a failed liveness probe does it too.",
        ("Look for an OOM kill in `dmesg` or `kubectl describe pod`, and raise the memory limit.",),
        role="effect",
    ),
)

FAILURES: dict[str, Failure] = {
    failure.name: failure
    for group in (
        _OF_SGLFIX,
        _OF_MEMORY,
        _OF_COMPILE_AND_CAPTURE,
        _OF_FUSION,
        _OF_RDMA,
        _OF_TOOLKIT,
        _OF_KERNELS,
        _OF_CHECKPOINTS,
        _OF_THE_COMMAND,
        _OF_WAITING,
    )
    for failure in group
}
