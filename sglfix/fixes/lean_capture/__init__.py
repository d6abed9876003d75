"""Leaves out the parts of a graph capture that prepare nothing."""

from sglfix.fixes._shared.around_calls import around_calls
from sglfix.fixes.lean_capture import collector, triton_key, warm_ups
from sglfix.patching.site import Patch

PATCHES: dict[str, Patch] = {
    "second-warm-up": warm_ups.warm_up_once,
    "second-prefill-warm-up": warm_ups.warm_up_once,
    "patch-model": warm_ups.note_compiled_sizes,
    "build-model": around_calls(triton_key.hash_meanwhile),
    "full-collections": collector.leave_imports_frozen,
    "prefill-collections": collector.leave_imports_frozen,
}
