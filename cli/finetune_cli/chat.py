"""`finetune chat`: tries a result."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.printable import printable
from finetune_cli.cluster.options import Connection, Output, connected
from finetune_cli.options import Mounts, TrustCode
from finetune_cli.output import print_note, print_trainer_notes, print_warning

if TYPE_CHECKING:
    from finetune_trainer.chat import Chat
    from finetune_trainer.scoring_chat import ScoringChat

MAX_MESSAGE_BYTES = 4 * 2**20


@connected
def chat(
    connection: Connection,
    output: Output,
    system: Annotated[str | None, typer.Option(help="The system prompt. By default, the one used in training.")] = None,
    prompt: Annotated[
        str | None, typer.Option(help="For a reward model, the question that each message is an answer to.")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="An image to attach at the start of each chat. May be repeated."
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The maximum number of tokens in one answer.")] = 512,
    trust_code: TrustCode = False,
    mount: Mounts = None,
) -> None:
    """Chat with a tuned model on this machine, or answer a message from standard input. Decoding is greedy.

    OUTPUT may also be a checkpoint, an adapter or any model. An empty line starts a new chat, and Ctrl-D ends.

    A classifier answers with its label and that label's probability, and a reward model with its score.
    """
    message = None if sys.stdin.isatty() else _read_message()

    from finetune_client.addresses import output_address
    from finetune_trainer.chat import open_chat

    print_trainer_notes()
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch, connection.files(mount) as access:
        uri = output_address(output, access)
        loaded = access.reading(
            lambda claims: open_chat(uri, claims, Path(scratch), system, prompt, image or [], trust_code=trust_code)
        )
    if message is None:
        _converse(loaded, max_tokens)
    else:
        _answer(loaded, message, max_tokens)


def _read_message() -> str:
    content = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    if len(content) > MAX_MESSAGE_BYTES:
        raise typer.BadParameter(f"standard input is one message, of at most {MAX_MESSAGE_BYTES >> 20} MiB")
    try:
        message = content.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise typer.BadParameter("standard input is not UTF-8 text; convert it to UTF-8") from error
    if not message:
        raise typer.BadParameter("standard input is empty; pipe a message in, or run this in a terminal")
    return message


def _converse(loaded: "Chat | ScoringChat", max_tokens: int) -> None:
    print_note("An empty line starts a new chat, and Ctrl-D ends.")
    while True:
        try:
            message = input("> ").strip()
        except EOFError:
            print()
            return
        if message:
            _answer(loaded, message, max_tokens)
        else:
            loaded.forget()


def _answer(loaded: "Chat | ScoringChat", message: str, max_tokens: int) -> None:
    is_complete = loaded.answer(message, max_tokens, lambda text: print(printable(text), end="", flush=True))
    print()
    if not is_complete:
        print_warning("the answer was truncated by --max-tokens or the model's context length")
