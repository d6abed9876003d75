"""Runs cases against SGLang's real scheduler loop, a step at a time, and prints their outcomes.

A case is a generator, and each `yield` lets the loop take one step. So it decides which requests
share a batch, and what happens while one is in flight. Only the sockets are stood in for.
"""

import gc
import inspect
import json
import os
import pickle
import sys
import traceback
from array import array
from importlib import import_module
from types import SimpleNamespace

import sglang
import zmq
from sglang.srt import server_args as arguments
from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as scheduling
from sglang.srt.sampling.sampling_params import SamplingParams

from sglfix.runtime import activation

CASE_MODULES = (
    "isolation_cases",
    "penalty_cases",
    "rl_cases",
    "released_weight_cases",
    "tensor_cases",
)
RELEASE = tuple(map(int, sglang.__version__.split(".")[:3]))
sent = []


def message(kind, **given):
    """One of SGLang's messages, with None for each other field that it requires."""
    fields = inspect.signature(cls := getattr(io_struct, kind)).parameters
    required = {name: None for name, each in fields.items() if each.default is each.empty}
    return cls(**required | {name: value for name, value in given.items() if name in fields})


class Stepped:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def ask(self, kind, **fields):
        return self.scheduler._request_dispatcher(message(kind, **fields))

    def submit(self, rid, ids, new_tokens=1, penalties=None, **fields):
        greedy = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        sampling = SamplingParams(**greedy, **penalties or {})
        sampling.normalize(None)
        ids = array("q", ids) if RELEASE >= (0, 5, 13) else list(ids)
        plain = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
        fields = plain | {"stream": False} | fields
        self.ask(
            "TokenizedGenerateReqInput", rid=rid, input_ids=ids, sampling_params=sampling, **fields
        )

    def finish(self, *rids):
        """Steps until these requests have finished, and the loop is idle."""
        for _ in range(200):
            yield
            if all(any(self.replies(rid, "finished_reasons")) for rid in rids):
                yield from (None, None)
                return
        raise TimeoutError(f"{rids} did not finish")

    def run(self, rid, ids, new_tokens=1, **fields):
        self.submit(rid, ids, new_tokens, **fields)
        yield from self.finish(rid)

    def replies(self, rid, field):
        """That field of each of its replies, taken by position as the tokenizer manager does."""
        batches = (each for each in sent if rid in (getattr(each, "rids", None) or ()))
        return [
            values[each.rids.index(rid)] if (values := getattr(each, field)) else None
            for each in batches
        ]

    def joined(self, rid, field):
        return [value for reply in self.replies(rid, field) for value in reply or ()]

    def reset(self):
        """Even after a death, so that one process serves every case."""
        scheduler = self.scheduler
        scheduler.running_batch = scheduling.ScheduleBatch(reqs=[], batch_is_full=False)
        if isinstance(scheduler.waiting_queue, list):
            scheduler.waiting_queue.clear()
        else:
            self.ask("AbortReq", rid="", abort_all=True)
        self._drop_results()
        for name in ("last_batch", "cur_batch", "chunked_req"):
            if name in vars(scheduler):
                setattr(scheduler, name, None)
        if getattr(scheduler, "_engine_paused", False):
            scheduler._engine_paused = False
        assert scheduler.flush_cache()
        sent.clear()

    def _drop_results(self):
        results, worker = getattr(self.scheduler, "result_queue", []), self.scheduler.tp_worker
        if results and hasattr(worker, "output_queue"):  # A thread runs the model before 0.5.4.
            worker.cur_sampling_info.sampling_info_done.set()
            for _ in results:
                worker.output_queue.get(timeout=60)
        results.clear()


def _keep_message(socket, data, *args, **kwargs):
    is_pickle = bytes(data[:1]) == pickle.PROTO
    sent.append(pickle.loads(data) if is_pickle else io_struct.msgpack_decode(data))


def _nothing_came(*args, **kwargs):
    raise zmq.Again


def _take_the_fixes_back():
    """A second process for stock SGLang would cost as much again."""
    for binding in activation._process._bindings.values():
        for site in binding._sites.values():
            for edit in reversed(site.edits):
                edit.undo()


def _run_instead_of_requests(names, report):
    """Has the scheduler's loop run each case with the fixes, then each without them."""
    cases = {key: each for name in CASE_MODULES for key, each in vars(import_module(name)).items()}
    toggles = ["on"] if os.environ.get("ONLY_WITH_FIXES") else ["on", "off"]
    remaining = [(toggle, name) for toggle in toggles for name in names]
    outcomes, current, is_proven = {"on": {}, "off": {}}, None, False
    take_requests = scheduling.Scheduler.process_input_requests

    def from_a_working_scheduler(case, stepped):
        """Otherwise a case could fail without its fix only because the last one had."""
        nonlocal is_proven
        is_proven = False
        gc.freeze()  # Later releases collect at every flush.
        if "off" in toggles:
            stepped.reset()
            yield from stepped.run("proof", range(10, 14), 2)
        stepped.reset()
        is_proven = True
        return (yield from case(stepped))

    def end_case(outcome):
        nonlocal current
        (toggle, name), current = remaining.pop(0), None
        outcomes[toggle][name] = outcome
        if len(remaining) == len(names):
            _take_the_fixes_back()
        if not remaining:
            report(outcomes)

    def step(scheduler, *args, **kwargs):
        nonlocal current
        if not current:
            current = from_a_working_scheduler(cases[remaining[0][1]], Stepped(scheduler))
        try:
            next(current)
        except StopIteration as end:
            end_case(end.value)
        return take_requests(scheduler, *args, **kwargs)

    def outliving_deaths(loop):
        def run(scheduler):
            while True:
                try:
                    loop(scheduler)
                except Exception as error:
                    if not (current and is_proven):
                        raise
                    traceback.print_exc()
                    current.close()
                    Stepped(scheduler).reset()
                    end_case(f"{type(error).__name__}: {error}")

        return run

    scheduling.Scheduler.process_input_requests = step
    for name in ("event_loop_normal", "event_loop_overlap"):
        setattr(scheduling.Scheduler, name, outliving_deaths(getattr(scheduling.Scheduler, name)))


def main():
    """argv: the names of the cases, with commas between them, then the server's arguments."""
    stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    settings = arguments.prepare_server_args(sys.argv[2:])
    ports = arguments.PortArgs.init_new(settings)
    rank = int(settings.tp_size == 2 and os.fork() == 0)

    def report(outcomes):
        if rank == 0:
            print(json.dumps(outcomes), file=stdout, flush=True)
        os._exit(0)

    _run_instead_of_requests(sys.argv[1].split(","), report)
    zmq.Socket.send, zmq.Socket.recv = _keep_message, _nothing_came
    # A scheduler that fails to start signals its parent, which is the test.
    scheduling.psutil.Process.send_signal = lambda *args: os._exit(1)
    parameters = inspect.signature(scheduling.run_scheduler_process).parameters
    given = {name: 0 for name, each in parameters.items() if each.default is each.empty}
    given |= {"server_args": settings, "port_args": ports, "tp_rank": rank, "dp_rank": None}
    given["pipe_writer"] = SimpleNamespace(send=lambda ready: None)
    scheduling.run_scheduler_process(**{name: given[name] for name in given.keys() & parameters})


if __name__ == "__main__":
    main()
