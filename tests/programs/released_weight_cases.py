"""Each kind of update while the weights are released.

A CPU's memory stays mapped, so without the fix the write shows. On a GPU it is an illegal address.
"""

import contextlib
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import zmq
from rl_cases import (
    KV_CACHE,
    NORM,
    memory_saver,
    release,
    resume,
    runner,
    save,
    update,
    update_norm,
    weights,
)
from stepped_scheduler import RELEASE

PATIENCE = timedelta(seconds=20)


@contextlib.contextmanager
def session(stepped):
    if RELEASE >= (0, 5, 21):
        assert stepped.ask("BeginWeightUpdateReqInput").success
    try:
        yield
    finally:
        if RELEASE >= (0, 5, 21):
            assert stepped.ask("EndWeightUpdateReqInput").success


def is_refused_only_while_released(stepped, send):
    def outcome():
        before = weights(stepped)
        with session(stepped):
            reply = send()
        if weights(stepped).equal(before):
            return "refused" if not reply.success and "Resume" in reply.message else reply.message
        return "written" if reply.success else reply.message

    with memory_saver(stepped) as saver:
        release(stepped, tags=["weights", "kv_cache"])
        seen = [outcome()]
        resume(stepped, tags=["weights"])  # The usual order: the KV cache comes back last.
        seen.append(outcome())
        if saver.paused:  # Before 0.4.8 there are no tags, and all of it is back.
            resume(stepped, **KV_CACHE)
        saver.enabled = False  # As without --enable-memory-saver, where a release frees nothing.
        release(stepped)
        seen.append(outcome())
        resume(stepped)
    return seen == ["refused", "written", "written"] or seen


def new_norm(stepped):
    return runner(stepped).model.get_parameter(NORM).detach() + 1


def files_for_released_weights(stepped):
    yield
    scales = iter((5, 6, 7))
    return is_refused_only_while_released(
        stepped, lambda: update(stepped, save(scale=next(scales)))
    )


def tensors_for_released_weights(stepped):
    yield
    is_right = is_refused_only_while_released(stepped, lambda: update_norm(stepped)[0])
    if is_right is not True or RELEASE < (1,):
        return is_right
    with memory_saver(stepped):
        release(stepped)
        reply = stepped.ask("PluginWeightUpdateReqInput", handler="any")
        return resume(stepped) and "Resume" in reply.message


def a_session_on_released_weights(stepped):
    """Each step runs once and in order, and only over weights that are there."""
    yield
    method, steps = runner(stepped).model.model.layers[0].mlp.down_proj.quant_method, []

    def noting(step):
        return lambda layer: steps.append((step, "weights" in saver.paused))

    with (
        memory_saver(stepped) as saver,
        mock.patch.object(method, "restore_weights_before_loading", noting("unpack")),
        mock.patch.object(method, "process_weights_after_loading", noting("repack")),
    ):
        release(stepped)
        with session(stepped):
            resume(stepped, **KV_CACHE)
            resume(stepped)
            is_updated = update_norm(stepped)[0].success
            release(stepped)
        resume(stepped)
    return (is_updated and steps == [("unpack", False), ("repack", False)]) or steps


def a_broadcast_to_released_weights(stepped):
    """The trainer is a thread, with its own end of a gloo group."""
    yield
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    dist, name = torch.distributed, f"trainer-{port}"

    def join():
        store = dist.TCPStore("127.0.0.1", port, 2, is_master=True, timeout=PATIENCE)
        for prefix in (name, f"{name}/", "cpu/"):  # Where SGLang, and then torch, put the group.
            store = dist.PrefixStore(prefix, store)
        return dist.ProcessGroupGloo(store, 0, 2, PATIENCE)

    with ThreadPoolExecutor(1) as trainer:
        joining = trainer.submit(join)
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        fields = {"world_size": 2, "group_name": name, "backend": "gloo"}
        assert stepped.ask("InitWeightsUpdateGroupReqInput", **place, **fields).success
        group = joining.result()

    def send():
        norm = new_norm(stepped)
        sending = group.broadcast([norm])
        dtype = str(norm.dtype).removeprefix("torch.")
        fields = {"names": [NORM], "dtypes": [dtype], "shapes": [list(norm.shape)]}
        reply = stepped.ask("UpdateWeightsFromDistributedReqInput", group_name=name, **fields)
        sending.wait()
        return reply

    return is_refused_only_while_released(stepped, send)


def open_handle(data, *where):
    """Stands in for CUDA IPC."""
    return torch.tensor(data, dtype=torch.uint8)


def checkpoint_engine_and_released_weights(stepped):
    """The library's own receiver, with a thread as its parameter server."""
    yield
    from sglang.srt.checkpoint_engine import checkpoint_engine_worker as module

    def serve(address, norm):
        handle = open_handle, (norm.view(torch.uint8).tolist(), *[0] * 6)
        bucket = [{"name": NORM, "shape": norm.shape, "dtype": norm.dtype, "offset": 0}]
        with zmq.Context.instance().socket(zmq.REQ) as sender:
            sender.sndtimeo = sender.rcvtimeo = PATIENCE.seconds * 1000
            sender.bind(address)
            for payload in (handle, bucket, None):
                sender.send_pyobj(payload)
                sender.recv()

    def send():
        address = f"ipc://@{tempfile.mkdtemp()[-40:]}"
        with ThreadPoolExecutor(1) as trainer:
            sending = trainer.submit(serve, address, new_norm(stepped))
            reply = stepped.ask("UpdateWeightsFromIPCReqInput", zmq_handles={"GPU-0": address})
            sending.result()
        return reply

    worker, real = module.SGLangCheckpointEngineWorkerExtensionImpl, zmq.backend.Socket
    with (
        mock.patch.multiple(worker, get_device_uuid=lambda _: "GPU-0", get_device_id=lambda _: 0),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.multiple(zmq.Socket, send=real.send, recv=real.recv),
    ):
        return is_refused_only_while_released(stepped, send)
