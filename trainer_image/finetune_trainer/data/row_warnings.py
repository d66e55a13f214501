"""What preparation tells the user about rows that were not trained just as they were written."""

from dataclasses import dataclass, field
from enum import Enum

_OTHER_TEMPLATE = "set spec.model.chatTemplate to one that writes them"


class RowWarning(Enum):
    """In order of importance, because the status has room for only a few."""

    TOOL_CALLS_LOST = f"the chat template drops tool calls, so they are not trained; {_OTHER_TEMPLATE}"
    REASONING_LOST = "the chat template drops the reasoning, so it is not trained; set spec.model.chatTemplate"
    TEXT_LOST = "the chat template drops or changes the text of a message"
    TOOLS_LOST = f"the chat template drops the tools; {_OTHER_TEMPLATE}"
    TOOL_RESULTS_LOST = f"the chat template drops tool results; {_OTHER_TEMPLATE}"
    SYSTEM_LOST = "the chat template drops the system prompt"
    ANSWER_CUT_OFF = "an answer lies wholly beyond maxLength and is not trained; raise spec.training.maxLength"
    TRUNCATED = "cut at maxLength, so the end is not trained; raise spec.training.maxLength"
    NOTHING_TO_TRAIN = "dropped, with no token to train on"
    EMPTY_ANSWER = "an empty answer is not trained"
    EMPTY_PROMPT = "the user's turn is empty"
    UNKNOWN_TOKENS = "the tokenizer does not know some of the text, and writes its unknown token"
    END_TOKEN_IN_ANSWER = "an answer holds the end token, which the template adds itself; remove it from the data"
    END_TOKEN_ADDED = "the chat template ends an answer with no token, so eos_token is added and trained"
    PROMPT_DIFFERS = "the template's generation prompt differs from the start of the finished turn, which is trained"
    SYSTEM_FOLDED = "the chat template has no system role, so that text opens the user's turn"
    OPENING_DROPPED = "the chat template refuses turns before the user's first, so they are left out"
    ROLES_JOINED = "the chat template needs alternating roles, so repeated ones are joined"
    CHAT_SPLIT = "split into several examples, because the template renders a turn differently once others follow"
    TRAILING_TURNS = "turns after the last answer are left out"


@dataclass
class RowWarnings:
    """How many rows each warning is about, and the first of them."""

    found: dict[RowWarning, tuple[int, str]] = field(default_factory=dict)

    def add(self, warning: RowWarning, location: str, count: int = 1) -> None:
        earlier, first = self.found.get(warning, (0, location))
        self.found[warning] = (earlier + count, first)

    def update(self, other: "RowWarnings") -> None:
        for warning, (count, location) in other.found.items():
            self.add(warning, location, count)

    def sentences(self) -> list[str]:
        return [about_rows(*self.found[warning], warning.value) for warning in RowWarning if warning in self.found]


def about_rows(count: int, first: str, text: str) -> str:
    return f"1 row ({first}): {text}" if count == 1 else f"{count:,} rows (first: {first}): {text}"
