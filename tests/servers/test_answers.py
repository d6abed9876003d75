"""stop-and-text and penalties on whole CPU servers, with the overlap scheduler on."""

import pytest
from support import MAIN

from tools.answer_cases import CROWDED, RETRACTING, SPELLED, answers_from
from tools.cpu_server import chat_model, cpu_server
from tools.environments import NEWEST
from tools.forced_answers import END
from tools.server import STOCK

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("answers")]
WRONG_IN_NEWEST = {"flush", "window", "twice", "characters"}


@pytest.fixture(scope="module")
def answers_of(tmp_path_factory):
    """Starts each server once, asks it everything, and stops it."""
    known = {}

    def answers_of(release, **options):
        if (key := (release, *options)) not in known:
            folder = tmp_path_factory.mktemp("server")
            environ = RETRACTING | {"TORCHDYNAMO_DISABLE": "1"}
            arguments = f"--model-path={chat_model('tiny-flat')}", "--skip-server-warmup", *CROWDED
            with cpu_server(release, folder, *arguments, **environ, **options) as server:
                server.wait_until_ready()
                known[key] = answers_from(server)
        return known[key]

    return answers_of


def assert_stops_and_text_are_right(answers):
    spelled = answers["spelled"]
    assert spelled["flush"] == ["", "stop", "7" * 51, [2, 51]]
    assert spelled["window"] == ["", "stop", "-" * 8, [2, 8]]
    assert spelled["string at the limit"] == ["", "stop", "777", [2, 3]]
    assert spelled["token at the limit"] == ["7", "stop", END, [2, 2]]
    assert [spelled["twice"][0].count(each) for each in "世😀€"] == [1, 1, 1]
    assert spelled["characters"] == ["世😀", "stop", "€", [2, 10]]
    assert answers["streamed"] == "7"


def test_stops_and_text_are_right(answers_of):
    assert_stops_and_text_are_right(answers_of(MAIN))


def assert_penalties_are_right(answers):
    assert answers["retractions"]
    assert answers["wrong_alone"] == answers["wrong_crowded"] == []


def test_penalties_follow_their_definition_through_merges_and_retractions(answers_of):
    assert_penalties_are_right(answers_of(MAIN))


def assert_has_the_defects(stock):
    assert stock["spelled"]["flush"][0] == "7" * 50
    assert stock["spelled"]["window"][:2] == ["-" * 20, "length"]
    assert stock["spelled"]["string at the limit"][:2] == ["777", "length"]
    assert stock["wrong_alone"]


@pytest.mark.slow
def test_a_stock_server_has_the_defects(answers_of):
    assert_has_the_defects(answers_of(MAIN, launcher=STOCK))


@pytest.mark.slow
def test_a_patched_release_answers_as_the_newest_does_where_that_is_right(answers_of):
    ours, newest = answers_of(MAIN), answers_of(NEWEST, launcher=STOCK)
    different = {name for name in SPELLED if ours["spelled"][name] != newest["spelled"][name]}
    assert different == WRONG_IN_NEWEST
    assert newest["spelled"]["twice"][0].count("世") == 2
    assert newest["spelled"]["characters"][:2] == ["世😀€", "length"]
    assert newest["streamed"] == "7世😀-"
    assert_penalties_are_right(newest)
    assert ours["crowded"] == newest["crowded"]


@pytest.mark.slow
def test_the_newest_release_is_right_once_patched(answers_of):
    assert_stops_and_text_are_right(answers_of(NEWEST))
    assert answers_of(NEWEST)["spelled"] == answers_of(MAIN)["spelled"]
