"""Updates from tensors that do not fit. Each has good tensors before the bad one."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from released_weight_cases import session
from rl_cases import MODEL, NORM, on_every_rank, runner, update, weights
from safetensors.torch import load_file

from sglfix.host.limits import Room

WRONG = torch.ones(3)


def checkpoint(scale):
    return [(name, each * scale) for name, each in load_file(MODEL / "model.safetensors").items()]


def send(stepped, *payloads, **fields):
    """One payload for each rank."""
    serialised = [each if isinstance(each, bytes) else pickle.dumps(each) for each in payloads]
    fields = {"serialized_named_tensors": serialised, "flush_cache": False} | fields
    with session(stepped):
        return stepped.ask("UpdateWeightsFromTensorReqInput", **fields)


def is_refused_whole(stepped, words, *payloads, **fields):
    before = weights(stepped)
    reply = send(stepped, *payloads, **fields)
    assert words in reply.message, reply.message
    return not reply.success and weights(stepped).equal(before)


def loads_as_from_disk(stepped, ranks=1):
    """Twice, as tensors that have loaded before take a shorter way."""
    assert update(stepped).success
    first = weights(stepped)
    return all(
        send(stepped, *[checkpoint(scale)] * ranks).success
        and weights(stepped).equal(first * scale)
        for scale in (2, 1)
    )


def a_tensor_of_a_wrong_shape(stepped):
    yield
    tensors = [*checkpoint(3), *checkpoint(5), (NORM, WRONG), *checkpoint(7)]
    return all(
        is_refused_whole(stepped, f"{NORM}: AssertionError", tensors)
        and loads_as_from_disk(stepped)
        for _ in range(2)
    )


def tensors_are_let_go(stepped):
    """On a GPU they are the trainer's memory, which must not wait for a collection."""
    yield
    model, seen = runner(stepped).model, []

    def note_and_load(tensors, load=model.load_weights):
        seen.extend(weakref.ref(each) for _, each in tensors)
        load(tensors)

    tensors = [(name, each.double()) for name, each in checkpoint(1)]
    gc.disable()
    try:
        with mock.patch.object(model, "load_weights", note_and_load):
            replies = [send(stepped, each) for each in ([(NORM, WRONG)], tensors, tensors)]
        is_freed = all(each() is None for each in seen)
    finally:
        gc.enable()
    return is_freed and [each.success for each in replies] == [False, True, True]


def a_wrong_shape_in_a_bucket(stepped):
    yield
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    name = "model.layers.1.self_attn.k_proj.weight"
    bucket = FlattenedTensorBucket(named_tensors=[*checkpoint(3), (name, WRONG.bfloat16())])
    payload = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
    return is_refused_whole(stepped, name, payload, load_format="flattened_bucket")


def an_unknown_name_or_format(stepped):
    yield
    good = (NORM, dict(checkpoint(3))[NORM])
    return is_refused_whole(
        stepped, "no.such.weight", [good, ("no.such.weight", WRONG)], load_format="direct"
    ) and is_refused_whole(stepped, "no-such-format", [good], load_format="no-such-format")


def tensors_that_cannot_be_read(stepped):
    yield
    cut = pickle.dumps(checkpoint(3))[:-1000]
    return (
        is_refused_whole(stepped, "cannot be read", cut)
        and is_refused_whole(stepped, "cannot be read", b"text", load_format="flattened_bucket")
        and is_refused_whole(stepped, "unchanged", [(NORM, "not a tensor")])
        and is_refused_whole(stepped, "unchanged", 7)
    )


def a_wrong_shape_in_a_thread_pool(stepped):
    """DeepSeek's loader works so for tensors in host memory."""
    yield
    model = runner(stepped).model

    def load_in_threads(tensors, load=model.load_weights):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(load, ([each] for each in tensors)))

    with mock.patch.object(model, "load_weights", load_in_threads):
        return is_refused_whole(stepped, NORM, [(NORM, WRONG), *checkpoint(3)])


def a_load_that_cannot_be_undone(stepped):
    """It stops the server, and the same lack of memory does not hinder a good update."""
    yield
    model = runner(stepped).model

    def rebind_and_load(tensors, load=model.load_weights):
        model.model.norm.weight.data = model.model.norm.weight.data + 1
        load(tensors)

    def stops_with(words):
        try:
            send(stepped, [*checkpoint(3), (NORM, WRONG)])
        except RuntimeError as error:
            return "mix of two models" in str(error) and words in str(error)

    with mock.patch.object(model, "load_weights", rebind_and_load):
        has_stopped = stops_with("replaced")
    with mock.patch("sglfix.fixes.rl_control.tensor_updates.room", lambda: Room(1, 1000)):
        has_stopped = has_stopped and stops_with("host memory")
        as_floats = [(name, each.float()) for name, each in checkpoint(1)]
        is_loaded = send(stepped, as_floats).success
    loaded = weights(stepped)
    return has_stopped and is_loaded and update(stepped).success and weights(stepped).equal(loaded)


def bad_tensors_on_one_rank(stepped):
    yield
    good = checkpoint(3)
    return on_every_rank(
        loads_as_from_disk(stepped, ranks=2)
        and is_refused_whole(stepped, f"rank 1: {NORM}", good, [*good, (NORM, WRONG)])
        and is_refused_whole(stepped, "rank 1: the tensors cannot be read", good, b"text")
        and is_refused_whole(stepped, "rank 1: the tensors cannot be read", good)
        and loads_as_from_disk(stepped, ranks=2)
    )


def everything_in(stepped):
    """With what a loader derives from the parameters, such as DeepSeek's `w_kc`."""
    model = runner(stepped).model
    derived = (each for module in model.modules() for each in vars(module).values())
    tensors = [*model.parameters(), *filter(torch.is_tensor, derived)]
    return torch.cat([each.detach().float().flatten() for each in tensors])


def another_models_loader(stepped):
    """A kept load must give what a plain one gives, and be undone to the last value."""
    yield
    first = everything_in(stepped)
    with mock.patch("sglfix.fixes.rl_control.undo_log.UndoLog") as log:
        assert send(stepped, checkpoint(1)).success and not log.called  # It is like the checkpoint.
    reply = send(stepped, [*checkpoint(2), (NORM, WRONG)])
    assert NORM in reply.message and everything_in(stepped).equal(first), reply.message
    assert send(stepped, [(name, each.float()) for name, each in checkpoint(2)]).success
    kept = everything_in(stepped)
    assert send(stepped, checkpoint(1)).success and everything_in(stepped).equal(first)
    runner(stepped).model.load_weights(checkpoint(2))
    return everything_in(stepped).equal(kept) and not kept.equal(first)
