"""Logs on standard error: one JSON object a line in a pod, plain text in a terminal."""

import logging
import os

from pythonjsonlogger.json import JsonFormatter

from finetune_api.printable import printable

FORMAT_VARIABLE = "FINETUNE_LOG_FORMAT"


class PrintableFormatter(logging.Formatter):
    """Messages quote names and values from users' files, which must not steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def configure_logs(rank: int | None = None) -> None:
    """Ranks other than 0 log only warnings, since they would all say the same."""
    handler = logging.StreamHandler()
    if os.environ.get(FORMAT_VARIABLE) == "text":
        prefix = f"rank {rank}: " if rank else ""
        handler.setFormatter(PrintableFormatter(f"%(asctime)s {prefix}%(message)s", "%X"))
        handler.addFilter(_mark_warnings)
    else:
        handler.setFormatter(
            JsonFormatter(
                "%(levelname)s %(name)s %(message)s",
                rename_fields={"levelname": "level", "name": "logger"},
                static_fields={} if rank is None else {"rank": rank},
                timestamp=True,
            )
        )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("finetune_trainer").setLevel(logging.WARNING if rank else logging.INFO)
    # torchrun's agent logs even a requested stop as an error. The outcome reports the real cause.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").addFilter(lambda _: False)


def _mark_warnings(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        record.msg = f"{record.levelname.lower()}: {record.msg}"
    return True
