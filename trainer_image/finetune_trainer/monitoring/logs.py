"""Logs on standard error: one JSON object a line in a pod, plain text in a terminal."""

import logging
import os
from pathlib import Path

from pythonjsonlogger.json import JsonFormatter

from finetune_api.passwords import hide_passwords_in_logs
from finetune_api.printable import printable

FORMAT_VARIABLE = "FINETUNE_LOG_FORMAT"


class PrintableFormatter(logging.Formatter):
    """A formatter that neutralizes control characters, since messages quote text from users' files."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _TextFormatter(PrintableFormatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"{record.levelname.lower()}: {record.message}"
        return super().formatMessage(record)


def configure_logs(rank: int | None = None, spool: Path | None = None) -> None:
    """Sets up logging. Ranks other than 0 log only warnings and errors, since they would repeat rank 0's lines."""
    hide_passwords_in_logs()
    handler = logging.StreamHandler()
    if os.environ.get(FORMAT_VARIABLE) == "text":
        prefix = f"rank {rank}: " if rank else ""
        handler.setFormatter(_TextFormatter(f"%(asctime)s {prefix}%(message)s", "%X"))
    else:
        handler.setFormatter(_json_formatter(rank))
    handlers = [handler, spool_handler(spool, rank)] if spool else [handler]
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("finetune_trainer").setLevel(logging.WARNING if rank else logging.INFO)
    # torchrun's agent logs even a requested stop as an error. The outcome reports the real cause.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").addFilter(lambda _: False)


def spool_handler(spool: Path, rank: int | None = None) -> logging.Handler:
    handler = logging.FileHandler(spool, encoding="utf-8")
    handler.setFormatter(_json_formatter(rank))
    return handler


def _json_formatter(rank: int | None) -> logging.Formatter:
    return JsonFormatter(
        "%(levelname)s %(name)s %(message)s",
        rename_fields={"levelname": "level", "name": "logger"},
        static_fields={} if rank is None else {"rank": rank},
        timestamp=True,
    )
