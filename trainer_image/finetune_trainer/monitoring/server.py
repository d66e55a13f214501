"""Rank 0's HTTP port: /progress for the operator and /metrics for Prometheus."""

import logging
import socket
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finetune_trainer.monitoring.progress import ProgressState

log = logging.getLogger(__name__)


class _BoardCollector(Collector):
    def __init__(self, board: ProgressState) -> None:
        self._board = board

    def collect(self) -> Iterator[Metric]:
        board = self._board
        steps, latest = board.progress.progress, board.latest
        for name, source, attribute, description in (
            ("step", steps, "step", "Steps done"),
            ("steps", steps, "total_steps", "Steps in the whole run"),
            ("remaining_seconds", steps, "seconds_left", "Estimated time to the last step"),
            ("eval_loss", steps, "eval_loss", "Latest loss on held-out rows"),
            ("loss", latest, "loss", "Loss of the latest step"),
            ("grad_norm", latest, "grad_norm", "Gradient norm before clipping"),
            ("learning_rate", latest, "learning_rate", "Learning rate of the latest step"),
            ("tokens_per_second", latest, "tokens_per_second", "Throughput over all ranks"),
            ("mfu_ratio", latest, "mfu", "Model FLOPs over the hardware's peak"),
            ("checkpoint_step", board.checkpoint, "step", "Step of the latest complete checkpoint"),
        ):
            if source is not None and (value := getattr(source, attribute)) is not None:
                yield GaugeMetricFamily(f"finetune_trainer_{name}", description, value=value)
        yield CounterMetricFamily("finetune_trainer_tokens", "Tokens in the steps done", value=board.tokens)


class _Server(ThreadingHTTPServer):
    def __init__(self, port: int, handler: type[BaseHTTPRequestHandler]) -> None:
        TCPServer.__init__(self, ("", port), handler, bind_and_activate=False)
        self.socket.close()
        both = socket.has_dualstack_ipv6()  # A pod's address may be of either kind.
        self.socket = socket.create_server(
            ("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        )


def serve(board: ProgressState, port: int) -> ThreadingHTTPServer | None:
    """Serve from a background thread. A port that cannot be opened never fails the job."""
    registry = CollectorRegistry()
    registry.register(_BoardCollector(board))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/progress":
                    self._answer("application/json", board.progress.model_dump_json(exclude_none=True).encode())
                case "/metrics":
                    self._answer(CONTENT_TYPE_PLAIN_0_0_4, generate_latest(registry))
                case _:
                    self.send_error(HTTPStatus.NOT_FOUND)

        def _answer(self, content_type: str, body: bytes) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            log.debug(format, *arguments)

    try:
        server = _Server(port, Handler)
    except OSError as error:
        log.warning("progress is not served, because port %d cannot be opened: %s", port, error)
        return None
    threading.Thread(target=server.serve_forever, name="progress", daemon=True).start()
    return server
