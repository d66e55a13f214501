import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from finetune_api.progress import CheckpointReport, Progress, RuntimeReport
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.server import serve
from finetune_trainer.output.metrics import HeldOutMetrics
from support.records import step_metrics


@pytest.fixture
def served():
    progress_state = ProgressState()
    server = serve(progress_state, 0)
    port = server.socket.getsockname()[1]
    yield (
        progress_state,
        lambda path: build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}").read().decode(),
    )
    server.shutdown()
    server.server_close()


def test_progress_is_empty_while_loading_and_then_follows_the_run(served):
    progress_state, get = served
    assert get("/progress") == "{}"
    before = HeldOutMetrics.of(3.0, {"rewardAccuracy": 0.5, "macroF1": 0.25})
    progress_state.start(RuntimeReport(attention="sdpa"), 10, before, [step_metrics(1, eval_loss=2.5), step_metrics(2)])
    progress_state.start_clock()
    progress_state.record_step(step_metrics(3, loss=1.25).with_named({"rewardAccuracy": 0.75}))
    progress_state.record_checkpoint(CheckpointReport(step=2, path="checkpoints/x"))

    shown = Progress.model_validate_json(get("/progress"))
    assert (shown.progress.step, shown.progress.total_steps, shown.progress.loss) == (3, 10, 1.25)
    assert (shown.progress.eval_loss, shown.resumed_from_step, shown.checkpoint.step) == (2.5, 2, 2)
    assert shown.progress.seconds_left is not None
    assert (shown.progress.metrics, shown.progress.reward_accuracy) == ({"rewardAccuracy": 0.75}, 0.75)
    assert shown.progress.eval_metrics_before == {"evalRewardAccuracy": 0.5, "evalMacroF1": 0.25}

    samples = {s.name: s.value for family in text_string_to_metric_families(get("/metrics")) for s in family.samples}
    assert samples["finetune_trainer_loss"] == 1.25
    assert samples["finetune_trainer_reward_accuracy"] == 0.75
    assert samples["finetune_trainer_eval_reward_accuracy"] == 0.5
    assert samples["finetune_trainer_eval_macro_f1"] == 0.25
    assert samples["finetune_trainer_tokens_total"] == 300
    assert samples["finetune_trainer_checkpoint_step"] == 2


def test_other_paths_are_not_found(served):
    with pytest.raises(HTTPError, match="404"):
        served[1]("/run.json")


def test_a_taken_port_only_warns(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert serve(ProgressState(), taken.getsockname()[1]) is None
    assert "progress is not served" in caplog.text
