"""Whatever a pod answers on its progress port, the operator takes only a short, valid report."""

import asyncio

import aiohttp
import pytest
from aiohttp import test_utils, web

from finetune_operator.controller.polling import fetch_progress

VALID = '{"progress": {"step": 3, "totalSteps": 9}, "fromANewerImage": 1}'


def ask(answer):
    async def handle(request):
        return web.Response(**answer) if request.path == "/progress" else web.Response(text=VALID)

    async def scenario():
        async with test_utils.RawTestServer(handle) as server, aiohttp.ClientSession() as session:
            return await fetch_progress(session, server.make_url("/progress"))

    return asyncio.run(scenario())


def test_a_valid_answer_is_read():
    assert ask({"text": VALID}).progress.step == 3


@pytest.mark.parametrize(
    "answer",
    [
        {"text": "<html>"},
        {"text": VALID + " " * 100_000},
        {"text": VALID.replace("3", "3" * 30)},
        {"text": '{"progress": {"step": 1, "totalSteps": 1, "loss": NaN}}'},
        {"text": VALID, "status": 500},
        {"status": 302, "headers": {"Location": "/elsewhere"}},
    ],
    ids=["not-json", "too-long", "too-large-a-number", "nan", "error", "redirect"],
)
def test_any_other_answer_is_ignored(answer):
    assert ask(answer) is None
