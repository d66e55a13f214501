"""Rank 0's HTTP port: /progress for the operator and /metrics for Prometheus."""

import logging
import socket
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic.alias_generators import to_snake

from finetune_api.metrics import metric_label
from finetune_api.progress import for_display
from finetune_trainer.monitoring.progress import ProgressState

log = logging.getLogger(__name__)


class _ProgressCollector(Collector):
    def __init__(self, state: ProgressState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        for name, value, description in self._gauges():
            if value is not None:
                yield GaugeMetricFamily(f"finetune_trainer_{name}", description, value=value)
        yield CounterMetricFamily("finetune_trainer_tokens", "Tokens in the steps done", value=self._state.tokens)

    def _gauges(self) -> Iterator[tuple[str, float | None, str]]:
        if steps := self._state.progress.progress:
            yield "step", steps.step, "Steps done"
            yield "steps", steps.total_steps, "Steps in the whole run"
            yield "remaining_seconds", steps.seconds_left, "Estimated time to the last step"
            yield "eval_loss", steps.eval_loss, "Latest loss on held-out rows"
        if latest := self._state.latest:
            yield "loss", latest.loss, "Loss of the latest step"
            yield "grad_norm", latest.grad_norm, "Gradient norm before clipping"
            yield "learning_rate", latest.learning_rate, "Learning rate of the latest step"
            yield "tokens_per_second", latest.tokens_per_second, "Throughput over all ranks"
            yield "mfu_ratio", latest.mfu, "Model FLOPs over the hardware's peak"
        if checkpoint := self._state.checkpoint:
            yield "checkpoint_step", checkpoint.step, "Step of the latest complete checkpoint"
        for name, value in for_display(self._state.named_metrics).items():
            yield to_snake(name).replace("_f_1", "_f1"), value, f"Latest {metric_label(name)}"


class _DualStackServer(ThreadingHTTPServer):
    """Listens on IPv4 and IPv6, because a pod's address may be of either kind."""

    def __init__(self, port: int, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(("", port), handler, bind_and_activate=False)
        self.socket.close()
        dual_stack = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual_stack else socket.AF_INET
        self.socket = socket.create_server(("", port), family=family, dualstack_ipv6=dual_stack)


def serve(state: ProgressState, port: int) -> ThreadingHTTPServer | None:
    """Serve from a background thread. A port that cannot be opened never fails the job."""

    class Handler(MetricsHandler):
        timeout = 10
        registry = CollectorRegistry()
        registry.register(_ProgressCollector(state))

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    super().do_GET()
                case "/progress":
                    self._send_progress()
                case _:
                    self.send_error(HTTPStatus.NOT_FOUND)

        def _send_progress(self) -> None:
            body = state.progress.model_dump_json(exclude_none=True).encode()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    try:
        server = _DualStackServer(port, Handler)
    except OSError as error:
        log.warning("progress is not served, because port %d cannot be opened: %s", port, error)
        return None
    threading.Thread(target=server.serve_forever, name="progress", daemon=True).start()
    return server
