"""Changes that make a real chat fit a strict template. They are tried in order, and only after a refusal."""

from collections.abc import Callable

from finetune_trainer.data.notes import Note
from finetune_trainer.data.shapes.chats import Message


def _join_repeated_roles(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and message["role"] != "tool" and _all_but_content(joined[-1]) == _all_but_content(message):
            joined[-1] = message | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def _all_but_content(message: Message) -> Message:
    return message | {"content": None}


def _drop_opening_answer(messages: list[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return [message for message in messages[:first] if message["role"] == "system"] + messages[first:]


def _fold_system_into_user(messages: list[Message]) -> list[Message]:
    return _join_repeated_roles([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


REPAIRS: tuple[tuple[Callable[[list[Message]], list[Message]], Note], ...] = (
    (_join_repeated_roles, Note.ROLES_JOINED),
    (_drop_opening_answer, Note.OPENING_DROPPED),
    (_fold_system_into_user, Note.SYSTEM_FOLDED),
)
