"""A password in an address reaches no log and no message, whichever library quotes it."""

import io
import logging
import sys

import pytest
from huggingface_hub import constants

from finetune_api.errors import JobError
from finetune_api.passwords import hide_passwords_in_logs, without_passwords
from finetune_cli.main import main
from finetune_trainer.data.sources.hub import Repository
from finetune_trainer.launch.failures import describe
from finetune_trainer.monitoring.logs import spool_handler
from support.hub import hub  # noqa: F401


@pytest.fixture
def hub_logger():
    factory, logger = logging.getLogRecordFactory(), logging.getLogger("huggingface_hub")
    handlers = list(logger.handlers)
    hide_passwords_in_logs()
    yield logger
    logging.setLogRecordFactory(factory)
    logger.handlers = handlers


def test_the_hub_clients_own_retry_line_has_no_password(hub, hub_logger, monkeypatch):  # noqa: F811
    hub.push("owner/model", {"config.json": b"{}"})
    snapshot = Repository("owner/model", "model", "spec.model.uri").snapshot("main")
    for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
        monkeypatch.setattr(constants, name, getattr(constants, name).replace("://", "://me:SECRET@"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub_logger.addHandler(logging.StreamHandler(logged := io.StringIO()))
    hub.failures = [503, 503, 403]

    with pytest.raises(JobError, match="forbids"):
        snapshot.download(["config.json"])
    assert "http://***@127.0.0.1" in logged.getvalue()
    assert "SECRET" not in logged.getvalue()


def test_a_traceback_and_a_failure_have_no_password(hub_logger, tmp_path):
    error = ValueError("Invalid endpoint: " + "https://me:SECRET@store.example")
    hub_logger.addHandler(handler := spool_handler(tmp_path / "log"))
    hub_logger.error("crashed", exc_info=error)
    handler.close()

    for text in ((tmp_path / "log").read_text(), describe(error, "preparing").message):
        assert "https://***@store.example" in text
        assert "SECRET" not in text


def test_a_command_that_crashes_prints_no_password(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "me:SECRET@127.0.0.1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    with pytest.raises(ValueError, match="Invalid endpoint") as caught:
        main(["export", "s3://bucket/out", "--to", str(tmp_path)])

    sys.excepthook(caught.type, caught.value, caught.tb)
    assert "Invalid endpoint: ***@127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "value", ["me:SECRET@proxy.example:3128", "http://me:SE/CRET@mirror.example", "x://a:SEC@RET@b"]
)
def test_a_variables_password_is_hidden_in_any_form(monkeypatch, value):
    monkeypatch.setenv("SOME_URL", value)
    assert without_passwords(f"cannot reach {value}").endswith("***@" + value.rpartition("@")[2])
    assert "SE" not in without_passwords(value)
    assert without_passwords("hf://datasets/owner/name@main") == "hf://datasets/owner/name@main"


def test_an_endpoint_that_cannot_be_parsed_is_not_quoted(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("://", "://127.0.0.1:SE/CRET@"))
    with pytest.raises(JobError, match="percent-encode") as caught:
        Repository("owner/model", "model", "spec.model.uri").snapshot("main")
    assert caught.value.__suppress_context__
