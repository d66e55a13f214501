"""The manual's pages, and the code blocks and commands in them."""

import re
import shlex
from pathlib import Path

REPO = Path(__file__).parents[2]
PAGES = [*sorted(REPO.glob("*.md")), *sorted(REPO.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(text, *languages):
    return [body for language, body in FENCE.findall(text) if language in languages]


def prose(text):
    return FENCE.sub("", text)


def shell_lines(text):
    """The commands in a page's code blocks, in order. In a console block, the lines without a prompt are output."""
    for language, body in FENCE.findall(text):
        for line in body.replace("\\\n", "").splitlines():
            if language == "console" and line.startswith("$ "):
                yield line.removeprefix("$ ")
            elif language == "sh" and line and not line.startswith("#"):
                yield line


def finetune_arguments(line):
    """The arguments that a shell line gives to `finetune`, or None if it runs another program."""
    match = re.search(r"(?:^|\| |^kubectl )finetune (.*)|-m finetune_cli (.*)", line)
    return shlex.split(match[1] or match[2], comments=True) if match else None
