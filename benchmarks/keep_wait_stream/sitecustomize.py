"""An experiment: makes torch 2.11 compile `wait_stream` as torch 2.13 and later do.

Put this folder on PYTHONPATH to run SGLang 1.0.1 compiled on a torch that it does not pin.
"""

from typing import Any

import wrapt


def keep_the_wait(streams: Any) -> None:
    call_method = streams.StreamVariable.call_method

    def traced(stream: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "wait_stream":
            return call_method(stream, tx, name, args, kwargs)
        indices = stream.user_object_index, args[0].realize().user_object_index
        tx.output.create_proxy("call_function", streams.torch.ops.streams.wait_stream, indices, {})
        return streams.CONSTANT_VARIABLE_NONE

    streams.StreamVariable.call_method = traced


wrapt.register_post_import_hook(keep_the_wait, "torch._dynamo.variables.streams")
