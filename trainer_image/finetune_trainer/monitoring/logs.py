"""Logs on standard error: one JSON object a line in a pod, plain text in a terminal."""

import logging
import os

from pythonjsonlogger.json import JsonFormatter

FORMAT_VARIABLE = "FINETUNE_LOG_FORMAT"


def configure_logs(rank: int | None = None) -> None:
    """Ranks other than 0 log only warnings, since they would all say the same."""
    handler = logging.StreamHandler()
    if os.environ.get(FORMAT_VARIABLE) == "text":
        handler.setFormatter(logging.Formatter(f"%(asctime)s {f'rank {rank}: ' if rank else ''}%(message)s", "%X"))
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
    # The agent reports every stop as an error, and the outcome says it better.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").addFilter(lambda _: False)


def _mark_warnings(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        record.msg = f"{record.levelname.lower()}: {record.msg}"
    return True
