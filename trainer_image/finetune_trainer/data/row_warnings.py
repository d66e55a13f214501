"""What preparation tells the user about rows that were not trained just as they were written."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from finetune_trainer.data.examples import Example
from finetune_trainer.data.images.families import IMAGE_REFUSAL

_OTHER_TEMPLATE = "set spec.model.chatTemplate to one that writes them"
_MOST_NAMES = 12


class RowWarning(Enum):
    """The warnings about rows, in order of importance, because the job's status has room for only a few."""

    TOOL_CALLS_LOST = f"the chat template drops tool calls, so they are not trained; {_OTHER_TEMPLATE}"
    ARGUMENTS_LOST = f"the chat template drops or changes arguments of tool calls; {_OTHER_TEMPLATE}"
    REASONING_LOST = "the chat template drops the reasoning, so it is not trained; set spec.model.chatTemplate"
    IMAGES_LOST = f"an image is not trained; {IMAGE_REFUSAL}, from the column that spec.dataset.columns.images names"
    RECORDING_LOST = "a column names audio or video, which is not trained"
    PROMPT_LOST = "the row has no prompt, and a column that may hold it is not read; name it in spec.dataset.columns"
    COLUMN_LOST = "a column would not be trained; add it to the prompt or the answer, or set spec.dataset.columns"
    FIELD_LOST = "a field would not be trained; move its text into a message's content"
    WEIGHT_NOT_APPLIED = "a message is trained in full or not at all, so a weight other than 0 and 1 is not applied"
    TEXT_LOST = "the chat template drops or changes the text of a message; set spec.model.chatTemplate"
    BEYOND_CONTEXT = (
        "the row is longer than the model's context; set spec.training.maxLength to truncate it, or for large images "
        "spec.model.maxImagePixels"
    )
    NO_ROOM_TO_ANSWER = "the prompt fills the model's context, so the row cannot be graded"
    PROMPT_IMAGES_TRUNCATED = (
        "maxLength cuts off an image of the prompt, so the row cannot be graded; raise spec.training.maxLength"
    )
    NO_PROMPT_TO_ANSWER = "held out but not graded, because plain text has no prompt to answer"
    EXPECTED_TOO_LONG = (
        "the expected answer is longer than generation.maxNewTokens, so exact-match can never find it right; "
        "raise spec.generation.maxNewTokens"
    )
    ANSWER_CELL_EMPTY = "the answer column is empty, so graders compare with the row's own last answer"
    ANSWER_CELL_NOT_TEXT = (
        "the answer column holds a list or an object, so built-in graders compare with its JSON text; "
        "to accept any of several answers, use a grader function"
    )
    ANSWER_COLUMN_UNUSED = "the job has no graders, so the answer column is not used; add spec.graders"
    LITTLE_ROOM_TO_ANSWER = "the model's context ends before an answer to this prompt reaches generation.maxNewTokens"
    NO_USER_TURN = "an answer has no user turn before it; a question in another column goes in spec.dataset.columns"
    NO_PROMPT_COLUMN = "the pair has no prompt of its own, so its two texts are trained verbatim, with no template"
    NO_COMMON_PROMPT = "the pair has no prompt, and its two texts start differently; name one in spec.dataset.columns"
    DIFFERENT_PROMPTS = "the pair's two chats differ before their answers, or in a later user turn"
    EQUAL_ANSWERS = "the pair's two answers are equal, at least as the chat template writes them, so it teaches nothing"
    TRUNCATED_BEFORE_DIFFERENCE = (
        "dropped, since maxLength truncates the pair before its answers differ; raise spec.training.maxLength"
    )
    ANSWER_SPLIT = "the template rewrites an answer's earlier turns; put all but the last into the prompt"
    TOOLS_LOST = f"the chat template drops the tools; {_OTHER_TEMPLATE}"
    TOOL_RESULTS_LOST = f"the chat template drops tool results; {_OTHER_TEMPLATE}"
    SYSTEM_LOST = "the chat template drops the system prompt"
    SYSTEM_NOT_ADDED = "the text is trained verbatim, so the system prompt is not added to it"
    STOP_TOKEN_INSIDE = "an answer has text after an end token, where a server would stop, so that token is left out"
    CONTROL_TOKENS = "the text holds control tokens, which the model reads as special tokens and not as text"
    MARK_WITHOUT_IMAGE = "the text holds <image>, but the row has no image, so that is trained as text"
    FIELDS_UNUSED = "these fields of a message are not used"
    ANSWER_BEYOND_MAX_LENGTH = "an answer starts beyond maxLength and is not trained; raise spec.training.maxLength"
    BEYOND_MAX_LENGTH = "dropped, since it is longer than maxLength; raise spec.training.maxLength"
    TRUNCATED = "truncated at maxLength, so the end is not trained; raise spec.training.maxLength"
    NOTHING_TO_TRAIN = "the row has no token to train on"
    EMPTY_ANSWER = "an empty answer is not trained"
    EMPTY_PROMPT = "the user's turn is empty"
    UNKNOWN_TOKENS = "the tokenizer does not know some of the text, and writes its unknown token"
    STOP_TOKEN_DOUBLED = "an answer already ends with an end token, which is replaced by the template's own"
    END_TOKEN_ADDED = "the chat template ends an answer with no token, so eos_token is added and trained"
    PROMPT_DIFFERS = (
        "the template's generation prompt differs from the finished turn, which is trained from where they diverge; "
        "serve with thinking on if the answers have reasoning, and off if they have none"
    )
    CALLS_SPLIT = "the chat template takes one tool call a turn, so each call is followed by its own result"
    SYSTEM_FOLDED = "the chat template has no system role, so that text is put at the start of the user's turn"
    OPENING_DROPPED = "the chat template refuses turns before the user's first, so they are left out"
    ROLES_JOINED = "the chat template needs alternating roles, so repeated ones are joined"
    CALL_IDS_WRITTEN = "the chat template needs ids of its own kind on tool calls, so calls and results get new ones"
    CHAT_SPLIT = "split into several examples, because the template renders a turn differently once others follow"
    TRAILING_TURNS = "turns after the last answer are left out, since no trained token could depend on them"

    def text(self, *, only_evaluated: bool) -> str:
        """Returns the warning, reworded if it is about rows that are evaluated and never trained."""
        return (
            self.value.replace("trained", "evaluated").replace("train on", "evaluate") if only_evaluated else self.value
        )


LONG_ROWS = "longRows"
OMISSIONS: dict[RowWarning, str | None] = {
    RowWarning.TOOL_CALLS_LOST: "tools",
    RowWarning.ARGUMENTS_LOST: "tools",
    RowWarning.TOOLS_LOST: "tools",
    RowWarning.TOOL_RESULTS_LOST: "tools",
    RowWarning.REASONING_LOST: "reasoning",
    RowWarning.IMAGES_LOST: "images",
    RowWarning.MARK_WITHOUT_IMAGE: "images",
    RowWarning.BEYOND_CONTEXT: LONG_ROWS,
    RowWarning.SYSTEM_LOST: "system",
    RowWarning.SYSTEM_NOT_ADDED: "system",
    RowWarning.OPENING_DROPPED: "openingTurns",
    RowWarning.STOP_TOKEN_INSIDE: "endTokens",
    RowWarning.TEXT_LOST: None,
    RowWarning.NO_COMMON_PROMPT: None,
    RowWarning.DIFFERENT_PROMPTS: None,
    RowWarning.ANSWER_SPLIT: None,
}
"""The warnings that mean lost data, each with the entry of spec.dataset.ignore that allows it.

Without that entry, the job is refused. A warning that maps to None makes the row a bad row.
"""


class RowNotes(dict[RowWarning, set[str]]):
    """One row's warnings, each with the fields or tokens that it is about."""

    def add(self, warning: RowWarning, *names: str) -> None:
        self.setdefault(warning, set()).update(names)

    def include(self, other: "RowNotes") -> None:
        for warning, names in other.items():
            self.add(warning, *names)


@dataclass
class Finding:
    """The rows that one warning is about."""

    place: str
    """The location of the first such row."""
    sample: Example | str
    """The first row's example or, if it gave none, its source text."""
    count: int = 1
    names: set[str] = field(default_factory=set)

    def sentence(self, text: str) -> str:
        rows = f"1 row ({self.place})" if self.count == 1 else f"{self.count:,} rows (first: {self.place})"
        return f"{rows}: {text}: {listed(sorted(self.names))}" if self.names else f"{rows}: {text}"


class RowWarnings(dict[RowWarning, Finding]):
    def add(self, warning: RowWarning, finding: Finding) -> None:
        first = self.setdefault(warning, finding)
        if first is not finding:
            first.count += finding.count
            first.names |= finding.names
        # Keep one name more than is shown, so that `listed` still adds "and more".
        first.names = set(sorted(first.names)[: _MOST_NAMES + 1])

    def sentences(self, *, only_evaluated: bool = False) -> dict[str, Example | str]:
        """Returns each warning's text and sample, the most important first."""
        found = (warning for warning in RowWarning if warning in self)
        return {self[own].sentence(own.text(only_evaluated=only_evaluated)): self[own].sample for own in found}

    def total(self, warnings: Iterable[RowWarning]) -> tuple[int, str]:
        """Returns the total row count of these warnings, and a sentence that describes them."""
        found = [warning for warning in warnings if warning in self]
        count = sum(self[warning].count for warning in found)
        return count, "; ".join(self[warning].sentence(warning.value) for warning in found)


class FileOmission(str):
    """A message that whole files would be lost or misread. Unlike a plain warning, it stops a new run from starting."""

    words: tuple[str, ...] = ()
    """The entries of spec.dataset.ignore that allow this omission."""


class ImagesInFile(FileOmission):
    words = ("images",)


def listed(names: Iterable[str]) -> str:
    shortened = [f"{name:.40}" for name in names]
    return ", ".join(shortened[:_MOST_NAMES]) + (" and more" if len(shortened) > _MOST_NAMES else "")
