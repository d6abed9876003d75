"""Gives an answer to each control call of an RL trainer that would have killed the server."""

from sglfix.fixes.rl_control import (
    disk_updates,
    draft_errors,
    draft_workers,
    flushes,
    memory_calls,
    released_server,
    released_sessions,
    tensor_updates,
)
from sglfix.fixes.rl_control.released_weights import drain_broadcast, drain_ipc, refuse_with
from sglfix.patching.site import Patch

# Of two wrappers of one function, the later is the outer.
PATCHES: dict[str, Patch] = {
    "flush-in-prefill": flushes.refuse_during_prefill,
    "flush-retracted": flushes.overlook_paused_queue,
    "paused-release": flushes.overlook_paused_queue,
    "flush": flushes.keep_refusal_from_update,
    "draft-tensors": draft_workers.update_target_instead,
    "ngram-files": draft_workers.add_updates_of_nothing,
    "failed-load": disk_updates.reload_after_failure,
    "bad-files": disk_updates.check_files_first,
    "update-busy": flushes.report_refusal,
    "tensor-update": flushes.report_refusal,
    "distributed-update": flushes.report_refusal,
    "ipc-update": flushes.report_refusal,
    "tensor-load": tensor_updates.undo_failed_load,
    "draft-file-load": draft_errors.keep_from_update,
    "draft-tensor-load": draft_errors.keep_from_update,
    "draft-file-error": draft_errors.report,
    "draft-tensor-error": draft_errors.report,
    "bad-tensors": tensor_updates.answer_failure,
    "update-while-released": refuse_with("UpdateWeightFromDiskReqOutput"),
    "released-tensors": refuse_with("UpdateWeightsFromTensorReqOutput"),
    "released-broadcast": refuse_with("UpdateWeightsFromDistributedReqOutput", drain_broadcast),
    "released-ipc": refuse_with("UpdateWeightsFromIPCReqOutput", drain_ipc),
    "released-plugin": refuse_with("PluginWeightUpdateReqOutput"),
    "session-while-released": released_sessions.note_release,
    "session-begin": released_sessions.note_release,
    "unpack": released_sessions.put_off,
    "repack": released_sessions.put_off,
    "session-resume": released_sessions.catch_up,
    "release": memory_calls.release_once,
    "memory-twice": memory_calls.resume_once,
    "release-busy": memory_calls.refuse_while_busy,
    "release-reply": memory_calls.raise_refusal,
    "release-call": released_server.note_release,
    "resume-call": released_server.note_resume,
    "send-one": released_server.refuse_requests,
    "send-batch": released_server.refuse_requests,
}
