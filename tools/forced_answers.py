"""Requests whose right answer is known, for a server of the model whose logits are all 1."""

import math
import random
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tools.models import CONFIGS
from tools.server import Server

Json = dict[str, Any]
VOCABULARY = CONFIGS["tiny-flat"]["vocab_size"]
START, END, DASH, SEVEN = 1, 2, 29, 39
# 世, 😀 and €, a byte at a time.
CJK, EMOJI, EURO = [175, 133, 240], [187, 249, 242, 218], [173, 220, 122]
CANDIDATES = range(5000, 5012)
STOP_TOKEN = 5003


def spelling(tokens: list[int], **params: Any) -> Json:
    """Forces these distinct tokens in this order, as the penalty sinks each once it has come."""
    bias = {str(token): 30 - index / 256 for index, token in enumerate(tokens)}
    forced = {"logit_bias": bias, "presence_penalty": 2, "max_new_tokens": len(tokens)}
    return {"input_ids": [100, 101], "sampling_params": {"temperature": 0} | forced | params}


def penalised(seed: int, new_tokens: int = 24) -> Json:
    """A request with a random mix of penalties, whose prompt ends in one of the candidates."""
    draw = random.Random(seed)
    params = {
        "temperature": 0,
        "max_new_tokens": draw.randint(new_tokens // 2, new_tokens),
        "logit_bias": {str(token): 60 + draw.random() for token in CANDIDATES},
        "frequency_penalty": draw.choice([0, 0.25, 0.5]),
        "presence_penalty": draw.choice([0, 0.75, -0.25]),
        "repetition_penalty": draw.choice([1, 1.5, 2]),
    }
    if seed % 4 == 0:
        params |= {"stop_token_ids": [STOP_TOKEN], "min_new_tokens": new_tokens // 3}
    prompt = [draw.randrange(100, 4000) for _ in range(draw.randint(1, 40))]
    return {"input_ids": [*prompt, draw.choice(CANDIDATES)], "sampling_params": params}


def right_logits(params: Json, earlier: list[int]) -> dict[int, float]:
    """By the definition of each penalty. Any other token's logit is 1."""
    logits = {}
    for token, count in Counter(earlier).items():
        logit = 1 - count * params.get("frequency_penalty", 0) - params.get("presence_penalty", 0)
        scale = params.get("repetition_penalty", 1)
        logits[token] = logit * scale if logit < 0 else logit / scale
    for token, bias in params.get("logit_bias", {}).items():
        logits[int(token)] = logits.get(int(token), 1) + bias
    if len(earlier) < params.get("min_new_tokens", 0):
        logits |= dict.fromkeys(params["stop_token_ids"], -math.inf)
    return logits


def right_answer(params: Json) -> tuple[list[int], list[float]]:
    """The greedy tokens and their logprobs. Of equal logits, the lowest id wins."""
    tokens: list[int] = []
    logprobs = []
    stops = set(params.get("stop_token_ids", ()))
    while len(tokens) < params["max_new_tokens"] and not stops.intersection(tokens[-1:]):
        logits = right_logits(params, tokens)
        logits[next(each for each in range(VOCABULARY) if each not in logits)] = 1
        tokens.append(max(sorted(logits), key=logits.__getitem__))
        total = sum(map(math.exp, logits.values())) + (VOCABULARY - len(logits)) * math.e
        logprobs.append(logits[tokens[-1]] - math.log(total))
    return tokens, logprobs


def ask_all(server: Server, requests: Iterable[Json], at_once: int = 8) -> list[Json]:
    """Side by side, so that batches are merged, mixed and filtered in mid-answer."""
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda each: server.post("/generate", **each).json(), requests))
