"""Renders a chat as `apply_chat_template` does, for a model that reads all of it and generates nothing."""

from finetune_trainer.data.chat import coverage
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import plain_messages


def render_whole_chat(chat: Chat, template: ChatTemplate, notes: RowNotes) -> tuple[str, list[str]]:
    """Returns the text, and the parts of the chat that may be missing from it for a reason that `notes` gives.

    The chat is not repaired, because whoever serves the model would then have to make the same repairs.
    """
    messages = plain_messages(template.messages_of(chat))
    # Reading has put tool calls into one form, which need not be the one that this template takes.
    adapted = [template.adapt(message) if "tool_calls" in message else message for message in messages]
    text = template.render(adapted, chat)
    coverage.note_lost_context(chat.messages, chat, text, template, notes)
    coverage.note_unwritten_names(messages, template, notes)
    coverage.note_control_tokens(messages, chat, template, notes)
    for answer, given in zip(adapted, chat.messages, strict=True):
        if answer["role"] != "assistant" or given.get("weight") == 0:
            continue
        lost = coverage.lost_from_answer(answer, text)
        if "tool_calls" in answer and template.drops_calls:
            lost.add(RowWarning.TOOL_CALLS_LOST)
        for warning in lost:
            notes.add(warning)
    return text, list(coverage.known_omissions(chat.messages, notes))
