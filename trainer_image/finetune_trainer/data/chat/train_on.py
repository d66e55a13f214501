"""Renders a chat for dataset.trainOn `last` or `all`."""

from dataclasses import replace

from finetune_trainer.data.chat import coverage
from finetune_trainer.data.chat.spans import Passage, RenderedChat, for_template
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.chat.turns import render_turn
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.fields import UnsupportedData
from finetune_trainer.data.shapes.messages import MARKED, plain_messages

TRAIN_ON_FIELD = "spec.dataset.trainOn"
_ONLY_ABOUT_ANSWERS = (RowWarning.CHAT_SPLIT, RowWarning.TRAILING_TURNS, RowWarning.EMPTY_ANSWER)


class _CannotTrainAll(UnsupportedData):
    field = TRAIN_ON_FIELD


def with_last_answer_only(chat: Chat) -> Chat:
    """Makes the assistant's earlier messages context. The last one keeps the marks that its row gives it."""
    earlier = set([index for index, message in enumerate(chat.messages) if message["role"] == "assistant"][:-1])
    return replace(chat, messages=[m | {"weight": 0} if i in earlier else m for i, m in enumerate(chat.messages)])


def with_every_answer(chat: Chat) -> Chat:
    """Makes the answers inside a prompt column trained too, and refuses an answer that its row marks as untrained."""
    # Only in a prompt column does a user's message have the weight 0, so the last such message ends the prompt.
    in_prompt = [i for i, m in enumerate(chat.messages) if m["role"] != "assistant" and m.get("weight") == 0]
    after_prompt = chat.messages[max(in_prompt, default=-1) + 1 :]
    if any(message.get("weight") == 0 or MARKED in message for message in after_prompt):
        problem = "the row marks an answer, or a part of it, as not to be trained, and trainOn is all"
        raise _CannotTrainAll(f"{problem}; remove the mark, or set trainOn to answers")
    return replace(chat, messages=plain_messages(chat.messages))


def as_one_trained_text(rendered: RenderedChat, chat: Chat, template: ChatTemplate) -> RenderedChat:
    """Replaces the passages by one rendering of the whole chat, which is trained from end to end.

    A template may leave out of an earlier turn what it writes in the last, so each answer is looked for again.
    """
    if rendered.is_verbatim or not rendered.passages:
        return replace(rendered, passages=[Passage(own.text, [(0, len(own.text))]) for own in rendered.passages])
    messages, notes = rendered.messages, rendered.notes
    adapted = [for_template(message, template) for message in messages]
    text = template.render(adapted, chat)
    for warning in _ONLY_ABOUT_ANSWERS:
        notes.pop(warning, None)
    last = adapted[-1]
    if last["role"] == "assistant":
        turn = render_turn(adapted[:-1], last, chat, template)
        if not template.stops.search(turn.text, turn.start):
            text += template.call_end_token if "tool_calls" in last else template.end_token
    if RowWarning.END_TOKEN_ADDED in notes and any(message["role"] == "assistant" for message in messages[:-1]):
        problem = "the chat template ends an answer with no token, so one text of several turns would not teach to stop"
        raise _CannotTrainAll(f"{problem}; set trainOn to answers, or give another spec.model.chatTemplate")
    coverage.note_lost_context(messages, chat, text, template, notes)
    coverage.note_unwritten_names(messages, template, notes)
    coverage.note_control_tokens(messages, chat, template, notes)
    for answer in (message for message in adapted if message["role"] == "assistant"):
        for warning in coverage.lost_from_answer(answer, text):
            notes.add(warning)
    images = sum(message["content"].count(IMAGE_MARK) for message in messages) if chat.has_images else 0
    omitted = list(coverage.known_omissions(chat.messages, notes))
    return replace(rendered, passages=[Passage(text, [(0, len(text))], images)], omitted=omitted)
