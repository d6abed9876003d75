"""The stops, texts and penalties that a whole server of the flat model is asked for."""

import json
import re
from typing import Any

from tools.forced_answers import (
    CJK,
    DASH,
    EMOJI,
    END,
    EURO,
    SEVEN,
    START,
    Json,
    ask_all,
    penalised,
    right_answer,
    spelling,
)
from tools.server import Server

# Prompts are cut into chunks and mixed with decode steps, and requests are retracted often.
CROWDED = ("--enable-mixed-chunk", "--chunked-prefill-size=32")
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
# No space among them: SGLang sends the text up to a space even when it is inside a character.
ASCII = list(range(17, 109))
PENALISED = [penalised(seed) for seed in range(24)]


def repeating(token: int, new_tokens: int, **params: Any) -> Json:
    return spelling([token], max_new_tokens=new_tokens, presence_penalty=0, **params)


SPELLED = {
    "flush": repeating(SEVEN, 80, stop="7" * 51),
    "window": repeating(DASH, 20, stop="-" * 8),
    "twice": spelling(ASCII[:46] + CJK + EMOJI + ASCII[46:] + EURO),
    "string at the limit": repeating(SEVEN, 3, stop="777"),
    "token at the limit": spelling([SEVEN, END]),
    "stop kept": spelling([DASH, SEVEN, *ASCII[:3]], stop="7", no_stop_trim=True),
    "no stop": spelling([DASH, SEVEN], stop="7-"),
    "no tokens": repeating(END, 0),
    "special shown": spelling([START, SEVEN], skip_special_tokens=False),
    "special hidden": spelling([START, SEVEN]),
    "characters": spelling(CJK + EMOJI + EURO, stop="€"),
}


def answers_from(server: Server) -> Json:
    """Start the server with CROWDED and RETRACTING."""
    spelled = map(outcome, ask_all(server, SPELLED.values()))
    answers: Json = {"spelled": dict(zip(SPELLED, spelled, strict=True))}
    answers["streamed"] = streamed_text(server)
    alone, crowded = ask_all(server, PENALISED[:6], at_once=1), ask_all(server, PENALISED)
    return answers | {
        "wrong_alone": wrongly_penalised(alone),
        "wrong_crowded": wrongly_penalised(crowded),
        "crowded": list(map(outcome, crowded)),
        "retractions": retractions(server),
    }


def retractions(server: Server) -> int:
    return sum(map(int, re.findall(r"#retracted_reqs: (\d+)", server.output())))


def outcome(reply: Json) -> list[Any]:
    meta = reply["meta_info"]
    reason = meta["finish_reason"]
    usage = [meta["prompt_tokens"], meta["completion_tokens"]]
    return [reply["text"], reason["type"], reason.get("matched"), usage]


def streamed_text(server: Server) -> str:
    """What a client of the OpenAI endpoint is shown before a stop string of two characters."""
    params = spelling([SEVEN, *CJK, *EMOJI, DASH], stop="世😀")["sampling_params"]
    params["max_tokens"] = params.pop("max_new_tokens")
    reply = server.post("/v1/completions", model="default", prompt="Hi", stream=True, **params)
    events = [line[6:] for line in reply.content.splitlines() if line.startswith(b"data: {")]
    return "".join(json.loads(each)["choices"][0]["text"] for each in events)


def wrongly_penalised(replies: list[Json]) -> list[int]:
    right = [right_answer(each["sampling_params"])[0] for each in PENALISED]
    return [seed for seed, reply in enumerate(replies) if reply["output_ids"] != right[seed]]
