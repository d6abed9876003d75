"""The servers that `serving` starts, and what it asks them.

A case yields its findings one by one, since its last question may kill a stock server.
"""

import os
import pickle
import time
from array import array
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import soak
from benchmarks.gpu import flush_cache, prompt
from tools.answer_cases import CROWDED, RETRACTING, answers_from, outcome, retractions
from tools.forced_answers import Json
from tools.models import CONFIGS
from tools.server import Server
from tools.traffic import Stream, generation, status
from tools.vision_model import IMAGE_MARK, VISION_ARGUMENTS, noise_image

VISION, MOE = "tiny-vision", "deepseek"
_FIRST, _SECOND = prompt(1, 24), prompt(2, 12)
_SCORING = {"return_logprob": True, "token_ids_logprob": prompt(3, 16)}
_SOAK_S = int(os.environ.get("SERVING_SOAK_S", 60))
_SOAK_ROUND = 200
_ENDLESS = 4000
_STOP_PLACES = range(2, 14)
_RETRACTED_BATCHES = 20
# A model that drafts for itself has every token accepted. NGRAM would not do: it runs without
# overlap, where SGLang judges the accepted tokens one by one.
_SELF_DRAFT = (
    "--speculative-algorithm=STANDALONE",
    "--speculative-draft-model-path={model}",
    "--speculative-num-steps=2",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=3",
)


class Case(NamedTuple):
    ask: Callable[[Server, list[Path]], Iterator[Json]]
    model: str
    arguments: tuple[str, ...] = ()
    environ: dict[str, str] = {}  # noqa: RUF012 (Nothing changes it.)
    seeds: tuple[int, ...] = (0,)
    """One for each checkpoint that `ask` is given. The server starts with the first."""
    with_stock: bool = True


def _answers(server: Server, models: list[Path]) -> Iterator[Json]:
    yield answers_from(server)


def _speculative_stops(server: Server, models: list[Path]) -> Iterator[Json]:
    """Stops at each token of one answer in turn, and so at each place in a step."""
    room = 2 * _STOP_PLACES.stop
    whole = server.generate(room, input_ids=_SECOND)
    yield {"tokens_a_step": whole["meta_info"].get("spec_accept_length")}
    lengths = range(1, _STOP_PLACES.stop)
    texts = ["", *(server.generate(each, input_ids=_SECOND)["text"] for each in lengths)]
    tried: Json = {"string": [], "token": [], "token before the limit": []}

    def attempt(kind: str, text: str, matched: object, length: int, **params: Any) -> None:
        params = {"temperature": 0, "max_new_tokens": room} | params
        reply = server.post("/generate", input_ids=_SECOND, sampling_params=params).json()
        tried[kind].append((outcome(reply), [text, "stop", matched, [len(_SECOND), length]]))

    for place in _STOP_PLACES:
        before, token = texts[place - 1], whole["output_ids"][place - 1]
        stop = texts[place].removeprefix(before)
        if stop.isascii() and texts[place].find(stop) == len(before):
            attempt("string", before, stop, place, stop=stop)
        attempt("token", before, token, place, stop_token_ids=[token])
        limited = {"stop_token_ids": [token], "max_new_tokens": place + 1}
        attempt("token before the limit", before, token, place, **limited)
    for kind, pairs in tried.items():
        wrong = [{"got": got, "right": right} for got, right in pairs if got != right]
        yield {kind: {"asked": len(pairs), "wrong": len(wrong), "examples": wrong[:2]}}


def _routed_experts(server: Server, models: list[Path]) -> Iterator[Json]:
    def experts(meta: Json) -> list[list[int]]:
        """Those of each token and layer. Rounding may change their order."""
        ids, each = (
            array("i", b64decode(meta["routed_experts"])),
            CONFIGS[MOE]["num_experts_per_tok"],
        )
        return [sorted(ids[start : start + each]) for start in range(0, len(ids), each)]

    alone = experts(_meta(server, return_routed_experts=True))
    yield {"distinct_experts": len(set().union(*alone))}
    beside, findings = _beside_a_stream(server, "routed_experts", return_routed_experts=True)
    yield findings | {"same_experts": experts(beside) == alone}


def _hidden_states(server: Server, models: list[Path]) -> Iterator[Json]:
    alone = _meta(server, return_hidden_states=True)["hidden_states"]
    flush_cache(server)
    cached = _FIRST[:4]
    server.generate(1, input_ids=cached)
    pair = _in_one_batch(server, 1, return_hidden_states=True)
    first, second = (meta["hidden_states"][0] for meta in pair)
    yield {
        "rows_of_others": len(first) - (len(_FIRST) - len(cached)),
        "rows_missing": len(_SECOND) - len(second),
        "gap_after_a_cache_hit": _gap(second, alone[0]),
    }
    beside, findings = _beside_a_stream(server, "hidden_states", return_hidden_states=True)
    yield findings | {"gap_beside_a_stream": _gap(beside["hidden_states"], alone)}


def _logprobs(server: Server, models: list[Path]) -> Iterator[Json]:
    """SGLang retracts the longer prompt of a pair, now and then just after their prefill."""

    def of_prompt(meta: Json) -> list[float]:
        return [entry[0] for entry in meta["input_token_logprobs"][1:]]

    asking = {"return_logprob": True, "logprob_start_len": 0}
    alone = of_prompt(_meta(server, **asking))
    pairs = [_in_one_batch(server, 3 + turn, **asking) for turn in range(_RETRACTED_BATCHES)]
    metas = [meta for pair in pairs for meta in pair]
    yield {
        "retractions": retractions(server),
        "prompt_gap": max(_gap(of_prompt(second), alone) for _, second in pairs),
        "short_replies": sum(
            len(meta["output_token_logprobs"]) != meta["completion_tokens"] for meta in metas
        ),
    }
    alone = _scores(_meta(server, **_SCORING))
    beside, findings = _beside_a_stream(server, "output_token_ids_logprobs", **_SCORING)
    yield findings | {"gap_beside_a_stream": _gap(_scores(beside), alone)}


def _images(server: Server, models: list[Path]) -> Iterator[Json]:
    """An image that the old weights saw, against its twin, which only the new weights see."""

    def about(image: str) -> list[float]:
        body = {"text": f"{IMAGE_MARK}What is it?", "image_data": image}
        return _scores(server.generate(1, **body, **_SCORING)["meta_info"])

    seen, twin = noise_image(), noise_image(first_byte=16)
    before = about(seen)
    time.sleep(0.5)  # Stock dies of an update while the overlap scheduler finishes its last step.
    server.post("/update_weights_from_disk", model_path=str(models[1]))
    after, fresh = about(seen), about(twin)
    yield {"gap_to_old_weights": _gap(fresh, before), "gap": _gap(after, fresh)}


def _trainer(server: Server, models: list[Path]) -> Iterator[Json]:
    """Stock would write to unmapped pages, which is a real illegal address."""

    def scores() -> list[float]:
        flush_cache(server)
        return _scores(_meta(server, **_SCORING))

    def update(model: Path) -> int:
        return status(server, "/update_weights_from_disk", model_path=str(model))

    before = scores()
    flush_cache(server)
    yield {"releases": [status(server, "/release_memory_occupation") for _ in range(2)]}
    yield {"while_released": [update(models[1]), status(server, "/generate", **generation(1))]}
    yield {"resumes": [status(server, "/resume_memory_occupation") for _ in range(2)]}
    for name, model in {"other": models[1], "first": models[0]}.items():
        yield {f"update_to_{name}": update(model), f"gap_of_{name}": _gap(scores(), before)}
    for name, sizes in {"misfit": (256, 3), "fit": (256,)}.items():
        flush_cache(server)
        body = {"serialized_named_tensors": [_norm_weights(sizes)]}
        answer = status(server, "/update_weights_from_tensor", **body)
        yield {f"tensors_that_{name}": answer, f"gap_of_{name}": _gap(scores(), before)}


def _norm_weights(sizes: tuple[int, ...]) -> str:
    import torch

    tensors = [("model.norm.weight", torch.full([size], 3.0)) for size in sizes]
    return b64encode(pickle.dumps(tensors)).decode()


def _soak(server: Server, models: list[Path]) -> Iterator[Json]:
    deadline = time.monotonic() + _SOAK_S
    starts = takewhile(lambda _: time.monotonic() < deadline, count(0, _SOAK_ROUND))
    yield soak.soak(server, (range(start, start + _SOAK_ROUND) for start in starts))


def _meta(server: Server, **fields: Any) -> Json:
    return dict(server.generate(4, input_ids=_SECOND, **fields)["meta_info"])


def _in_one_batch(server: Server, new_tokens: int, **fields: Any) -> list[Json]:
    """Token ids reach the scheduler in one message, and so share a prefill."""
    body = generation(new_tokens, input_ids=[_FIRST, _SECOND], **fields)
    return [reply["meta_info"] for reply in server.post("/generate", **body).json()]


def _beside_a_stream(server: Server, key: str, **fields: Any) -> tuple[Json, Json]:
    """A stream has a reply in every step, so it shares one message with the other request's."""
    flush_cache(server)
    stream = Stream(server, **generation(_ENDLESS, "neighbour"))
    stream.read()
    meta = _meta(server, **fields)
    server.post("/abort_request", rid="neighbour")
    chunks = [chunk["meta_info"] for chunk in stream]
    return meta, {
        "neighbour_ran_throughout": chunks[-1]["finish_reason"]["type"] == "abort",
        "neighbour_got_some": any(chunk.get(key) for chunk in chunks),
    }


def _scores(meta: Json) -> list[float]:
    return [entry[0] for step in meta["output_token_ids_logprobs"] for entry in step]


def _gap(some: Any, others: Any) -> float:
    """The largest difference between two nested lists of numbers, as far as both go."""
    if isinstance(some, list):
        return max(map(_gap, some, others))
    return float(abs(some - others))


CASES = {
    "answers": Case(_answers, "tiny-flat", CROWDED, RETRACTING),
    "speculative": Case(_speculative_stops, "tiny-chat", _SELF_DRAFT),
    "experts": Case(_routed_experts, MOE, ("--enable-return-routed-experts",)),
    "hidden-states": Case(_hidden_states, "tiny-chat", ("--enable-return-hidden-states",)),
    "logprobs": Case(_logprobs, "tiny-chat", environ=RETRACTING),
    "images": Case(_images, VISION, VISION_ARGUMENTS, seeds=(0, 1)),
    "trainer": Case(
        _trainer, "tiny-chat", ("--enable-memory-saver",), seeds=(0, 1), with_stock=False
    ),
    "soak": Case(_soak, "tiny-chat", soak.ARGUMENTS, with_stock=False),
}
