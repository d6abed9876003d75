"""Leaves every rank with its old weights when an update from tensors fails on any of them.

Only a model's own loader knows what fits it, and some loaders keep state, so a trial run would not
be safe. The real load runs once, and what it overwrites is kept until every rank is through. That
is skipped for tensors like those that have loaded before, from the checkpoint or in an update.
"""

import copy
import pickle
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglfix.fixes._shared.vote import summary
from sglfix.fixes.rl_control.attributes import replaced
from sglfix.fixes.rl_control.schedulers import (
    Ranks,
    exchange,
    open_vote,
    runner_behind,
    runner_of,
    scheduler_of,
)
from sglfix.host.limits import room
from sglfix.host.weight_files import check_weight_files, read_tensors
from sglfix.patching.site import Function, Site

if TYPE_CHECKING:
    from sglfix.fixes.rl_control.undo_log import UndoLog

_SHARE_OF_FREE_MEMORY = 0.25
_FORMATS_OF_LOAD_WEIGHTS = (None, "flattened_bucket")
_FINE, _NEW, _FAILED = range(3)
"""What a rank tells the others. The highest counts."""
_STATE = "_sglfix_tensor_updates"
_current: ContextVar["_Update | None"] = ContextVar("tensor_update", default=None)


def answer_failure(site: Site) -> None:
    def wrap(update: Function) -> Function:
        def update_or_refuse(handler: Any, recv_req: Any, *args: Any, **kwargs: Any) -> Any:
            scheduler = scheduler_of(handler)
            if _STATE not in vars(scheduler):
                loaded = _kinds_in_checkpoint(runner_of(handler).model_config)
                setattr(scheduler, _STATE, (Ranks(scheduler), defaultdict(loaded.copy)))
            ranks, known = getattr(scheduler, _STATE)
            if not ranks.all_have_the_fix:
                return update(handler, recv_req, *args, **kwargs)
            # From 0.5.21 a call may be for the draft alone, which shows nothing of the target.
            known = known[getattr(recv_req, "selector", None)]
            this = _Update(handler, ranks, known)
            token = _current.set(this)
            try:
                reply = update(handler, recv_req, *args, **kwargs)
            except Exception as error:
                if this.has_begun:
                    raise
                # Once more with no tensors, to meet the other ranks at the vote and the barrier.
                this.cause = f"the tensors cannot be read: {_described(error)}"
                reply = update(handler, _emptied(recv_req), *args, **kwargs)
                this.refusal = this.refusal or _refusal(this.cause)
            finally:
                _current.reset(token)
            if this.refusal:
                site.acted("bad updates refused")
                site.say(this.refusal)
                reply.success, reply.message = False, this.refusal
            else:
                known.update(this.new)
            return reply

        return update_or_refuse

    site.wrap(wrap)


def undo_failed_load(site: Site) -> None:
    """It returns a failure, so that the update runs on to the barrier at its end."""

    def wrap(load: Function) -> Function:
        def load_or_undo(self: Any, named_tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if (update := _current.get()) is None or update.is_settled:
                return load(self, named_tensors, *args, **kwargs)
            return update.load(
                runner_behind(self),
                lambda: load(self, named_tensors, *args, **kwargs),
                named_tensors,
                args[0] if args else kwargs.get("load_format"),
            )

        return load_or_undo

    site.wrap(wrap)


class _RefusedError(Exception):
    """Some rank has failed before any has written."""


class _Update:
    """One call. A draft model may load first, and it can share weights with the target."""

    def __init__(self, handler: Any, ranks: Ranks, known: set[str]) -> None:
        self._handler, self._ranks, self._known = handler, ranks, known
        self.new: set[str] = set()
        self._names: dict[int, str] = {}
        self._log: UndoLog | None = None
        self._is_doomed = self.has_begun = self.is_settled = False
        self.cause = self.refusal = ""

    def load(self, runner: Any, load: Callable[[], Any], tensors: Any, load_format: Any) -> Any:
        is_target = not getattr(runner, "is_draft_worker", False)
        try:
            result = self._watch(runner.model, load, tensors, load_format)
        except _RefusedError:
            pass
        except Exception as error:
            if self.has_begun and not (is_target and self._log):
                raise  # A draft's error has its own remedy. Without a log, the weights are a mix.
            self.cause = self.cause or _described(error, self._culprit(error))
        else:
            if not result[0] and (is_target or not self.has_begun):
                self.cause = self.cause or result[1]
        if not self.has_begun:
            self._begin((), load_format)
        if not (is_target or self._is_doomed):
            return result
        self.is_settled = True
        if self._is_doomed or (self._log and self._ranks.highest(bool(self.cause))):
            self._undo()
            return False, self.refusal
        self._log = None
        return result

    def _watch(self, model: Any, load: Callable[[], Any], tensors: Any, load_format: Any) -> Any:
        if load_format not in _FORMATS_OF_LOAD_WEIGHTS:
            return self._write(load, tensors, load_format)
        load_weights = model.load_weights

        # Only here are buckets split, and the handles of other processes' tensors opened.
        def watched(weights: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(model, "load_weights", load_weights):
                return self._write(lambda: load_weights(weights, *args, **kwargs), weights, None)

        with replaced(model, "load_weights", watched):
            return load()

    def _write(self, write: Callable[[], Any], tensors: Any, load_format: Any) -> Any:
        if not self.has_begun:
            self._begin(tensors, load_format)
        if self._is_doomed:
            raise _RefusedError
        if not self._log:
            return write()
        self._names = {id(tensor): name for name, tensor in _pairs(tensors)}
        with self._log.recording():
            return write()

    def _begin(self, tensors: Any, load_format: Any) -> None:
        self.new = {_kind(load_format, *pair) for pair in _pairs(tensors)} - self._known
        worst = self._ranks.highest(_FAILED if self.cause else _NEW if self.new else _FINE)
        self.has_begun, self._is_doomed = True, worst == _FAILED
        if worst == _NEW:
            from sglfix.fixes.rl_control.undo_log import UndoLog  # It imports torch.

            share = room().memory * _SHARE_OF_FREE_MEMORY / self._ranks.count
            self._log = UndoLog(runner_of(self._handler).model, int(share))

    def _undo(self) -> None:
        obstacle = self._log.undo() if self._log else ""
        vote = open_vote(scheduler_of(self._handler), "tensors")
        ballots = exchange(vote, (self.cause, obstacle))
        causes, obstacles = (
            summary({rank: ballot[index] for rank, ballot in ballots.items()}) for index in (0, 1)
        )
        if obstacles:
            raise RuntimeError(
                f"the weights are a mix of two models: an update failed ({causes}), and cannot be "
                f"undone ({obstacles})"
            )
        self.refusal = _refusal(causes)

    def _culprit(self, error: Exception) -> str:
        """The tensor that the innermost frame had in hand."""
        # Not the frame that holds the error: a cycle would keep the tensors alive.
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))[1:]):
            if frame.f_globals.get("__name__", "").startswith("concurrent."):
                break  # The loader that handed the task to a pool has gone on to other tensors.
            for value in frame.f_locals.values():
                for each in value if isinstance(value, tuple) else [value]:
                    if id(each) in self._names:
                        return self._names[id(each)]
        return ""


def _pairs(tensors: Any) -> Iterator[tuple[str, Any]]:
    """A custom loader may take anything, and a look at an iterator would use it up."""
    for entry in tensors if isinstance(tensors, list | tuple) else [tensors]:
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2
        yield (str(entry[0]), entry[1]) if is_pair else ("", entry)


def _kind(load_format: Any, name: str, tensor: Any) -> str:
    shape, dtype = getattr(tensor, "shape", None), getattr(tensor, "dtype", None)
    return f"{load_format} {name} {type(tensor).__name__} {shape} {dtype}"


def _kinds_in_checkpoint(config: Any) -> set[str]:
    """None for a quantised model, which repacks its weights once they have loaded."""
    with suppress(Exception):  # Then the first update keeps copies.
        if not config.quantization:
            empty = sys.modules["torch"].empty
            return {
                _kind(None, name, empty(entry["shape"], dtype=config.dtype, device="meta"))
                for path in check_weight_files(Path(config.model_path), ["*.safetensors"]).present
                for name, entry in read_tensors(path).items()
            }
    return set()


class _NoTensors(bytes):
    """An empty payload for any rank. The oldest releases take one for all, and do not index it."""

    def __getitem__(self, rank: Any) -> Any:
        return bytes(self)


def _emptied(request: Any) -> Any:
    empty = copy.copy(request)
    empty.serialized_named_tensors = _NoTensors(pickle.dumps([]))
    return empty


def _described(error: Exception, tensor: str = "") -> str:
    return ": ".join(filter(None, (tensor, type(error).__name__, str(error))))


def _refusal(causes: str) -> str:
    return f"Cannot update the weights from these tensors ({causes}). The weights are unchanged."
