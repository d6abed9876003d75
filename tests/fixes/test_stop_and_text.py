"""stop-and-text against SGLang's real requests, output stream and detokenizer.

tests/servers/test_answers.py has the same defects on whole servers.
"""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CATALOG, RECORDS, one_quick, ran_on_cpu, run

from sglfix.fixes.stop_and_text.stop_strings import ends_in_the_start_of
from sglfix.settings import toggle_variable
from tools import ROOT
from tools.cpu_server import chat_model
from tools.environments import nearest_environment, python_for
from tools.forced_answers import CJK, DASH, EMOJI, END, SEVEN, START
from tools.releases import source_of

FIX = "stop-and-text"
T, U = 100, 101
# The flushes after 50 and 100 tokens both fall inside a character.
TWO_CUT_CHARACTERS = [T] * 46 + CJK + EMOJI + [U] * 46 + EMOJI
ONLY_ON_A_SERVER = "1.0.1"


def case(steps, text, reason="stop", tokens=None, stream=False, **params):
    """A step is a token, or a list of those that a speculative step accepted."""
    steps = [each if isinstance(each, list) else [each] for each in steps]
    total = sum(map(len, steps))
    params = {"max_new_tokens": total if reason == "length" else 99} | params
    right = {"text": text, "reason": reason, "tokens": tokens or total}
    return {"steps": steps, "params": params, "stream": stream, "right": right}


def with_special_token(skip):
    text = "tu" if skip else "t<|im_start|>u"
    return case([T, START, U], text, "length", skip_special_tokens=skip)


# By defect, batches that stock SGLang answers wrongly.
WRONG = {
    "stop-flush": [
        [case([T] * 49 + [SEVEN, DASH], "t" * 49, stop="7-", stream=True)],
        [case([T] * 49 + [SEVEN, DASH], "t" * 49, stop="7-")],
        [case([T, *CJK, *EMOJI], "t", stop="世😀", stream=True)],
    ],
    "stop-window": [[case([T] + [DASH] * 8, "t", stop="-" * 8)]],
    "stop-at-limit": [
        [case([T, SEVEN, SEVEN], "t", stop="77", max_new_tokens=3)],
        [case([T, END], "t", max_new_tokens=2)],
        [case([T, [U, END, T, T]], "tu", tokens=3, max_new_tokens=4)],
    ],
    "stop-speculative": [
        [case([T, [SEVEN, U, U, U, U]], "t", tokens=2, stop="7")],
        [case([T, [SEVEN, U, END]], "t", tokens=2, stop="7")],
        [case([T, [U, SEVEN, U, U, U, U]], "tu7", tokens=3, stop_regex=r"\d")],
    ],
    "text-twice": [[case(TWO_CUT_CHARACTERS, f"{'t' * 46}世😀{'u' * 46}😀", "length")]],
    "special-tokens": [
        [with_special_token(True), with_special_token(False), with_special_token(True)],
        [with_special_token(False), with_special_token(True)],
    ],
}
RIGHT = [
    [case([T, SEVEN, U, SEVEN], "t7u7", "length", stop="7-", stream=True)],
    [case([T, END], "t", "length", ignore_eos=True)],
    [case([T, [U, U, SEVEN, END]], "tuu", "length", tokens=3, stop="7", max_new_tokens=3)],
    [case([T, [U, U], [U, END, U]], "tuuu", tokens=5, stop="7")],
]
BATCHES = {
    f"{name} {index}": batch
    for name, batches in (WRONG | {"right": RIGHT}).items()
    for index, batch in enumerate(batches)
}
RELEASES = sorted({each for name in WRONG for each in ran_on_cpu(FIX, name)} - {ONLY_ON_A_SERVER})


def mistakes(release):
    """With the fix off and on, the names of the batches that get a wrong answer."""
    result = run(
        python_for(nearest_environment(release)),
        ROOT / "tests/programs/finish_answers.py",
        *(f"{toggle}:{source_of(release)}" for toggle in ("off", "auto")),
        PYTHONPATH=str(ROOT),
        TOKENIZER=str(chat_model()),
        CASES=json.dumps(BATCHES),
        SGLANG_IS_FLASHINFER_AVAILABLE="false",
        # Otherwise their targets are imported too.
        **{toggle_variable(other): "off" for other in CATALOG},
    )
    reports = list(map(json.loads, result.stdout.splitlines()))
    assert not any("error" in each for each in reports), result.stdout + result.stderr
    return [
        {name: got for name, got in report.items() if not all(map(is_right, got, BATCHES[name]))}
        for report in reports
    ]


def is_right(answer, case):
    # From 0.5.13 the program sends no text.
    return answer == case["right"] | ({"text": None} if answer["text"] is None else {})


@pytest.mark.sglang
@pytest.mark.parametrize("release", one_quick(RELEASES))
def test_each_defect_shows_only_with_the_fix_off(release):
    off, on = mistakes(release)
    assert on == {}
    shown = {name.split()[0] for name in off}
    assert shown >= {name for name in WRONG if release in ran_on_cpu(FIX, name)}
    assert shown <= {name for name, each in RECORDS[FIX].defects.items() if each.among([release])}


@given(
    st.text("ab世", max_size=8), st.lists(st.text("ab世", max_size=5), max_size=3), st.booleans()
)
def test_text_is_held_exactly_when_it_ends_in_the_start_of_a_stop(text, stops, is_cut):
    starts = tuple(stop[:size] for stop in stops for size in range(1, len(stop) + 1))
    cut = "\N{REPLACEMENT CHARACTER}" * is_cut
    assert ends_in_the_start_of(text + cut, stops) == text.endswith(starts)
