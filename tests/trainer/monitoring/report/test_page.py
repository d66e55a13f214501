import re
from html.parser import HTMLParser

import pytest
import yaml

from finetune_api.spec.training import LoraSpec
from finetune_trainer.monitoring.report import charts
from finetune_trainer.monitoring.report.page import render_report
from finetune_trainer.monitoring.report.tables import Run
from finetune_trainer.output.export.card import Usage, model_card
from finetune_trainer.output.record import AttemptStart
from finetune_trainer.output.worst_examples import Span, WorstExample
from support.records import job_spec, run_record, step_metrics

MARKUP = '</title><script src="x">`{{ 7 * 7 }}`</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def run(**fields):
    history = [*map(step_metrics, (1, 2, 3)), step_metrics(4, eval_loss=1.5)]
    return Run(run_record(eval_loss_before=2.0, **fields), history)


def test_the_page_says_whether_training_helped_and_needs_no_other_file():
    page = Page(render_report([run()]))
    assert all(
        text in page.text
        for text in ("2.0000", "1.5000", "The held-out loss fell from 2 to 1.5.", "no GPU was asked for")
    )
    assert page.count("polyline") == 5
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_a_result_that_is_worse_than_its_base_opens_the_page_with_its_cost():
    start = AttemptStart(attempt=1, time="2026-01-01T00:00:00Z", from_step=0, hardware="8 x H100", seconds=5400)
    record = run_record(eval_loss_before=10.8, starts=[start], export={})
    html = render_report([Run(record, [*map(step_metrics, (1, 2, 3)), step_metrics(4, eval_loss=4596.2)])])

    assert re.search('class="verdict worse">(.*?)</p>', html)[1] == (
        "The result is worse than its base: the held-out loss rose from 10.8 to 4,596. 1 of 9 rows was dropped. "
        "It took 1 h 30 min and 12 GPU-hours."
    )


def test_the_worst_examples_show_each_wrong_token_as_text():
    spans = [Span(text=MARKUP), Span(text="card", trained=True), Span(text="<b>", trained=True, predicted="<i>")]
    html = render_report([run(worst_examples=[WorstExample(loss=2, wrong_tokens=1, trained_tokens=2, spans=spans)])])

    assert '<span class="trained">card</span><span class="wrong">&lt;b&gt;<sup>&lt;i&gt;</sup></span>' in html
    assert Page(html).count("script") == 0


def test_names_stay_text():
    page = Page(render_report([run(name=MARKUP, spec=job_spec(dataset={"uri": MARKUP})), run()]))
    assert page.count("script") == 0
    assert MARKUP in page.text


def test_a_comparison_marks_the_settings_that_differ_and_warns_of_other_data():
    faster = run(spec=job_spec(training={"learningRate": 1e-3}))
    html = render_report([run(), faster])
    assert re.findall(r'class="differs"><th scope="row">(.*?)<', html) == ["training.learningRate"] * 2
    assert html.index("training.learningRate") < html.index("Held-out loss")
    assert "may not be comparable" not in html
    assert "may not be comparable" in render_report([run(), run(data_hash="other")])


def test_a_run_without_steps_has_a_page():
    assert "0 of 4" in render_report([Run(run_record(), [])])


@pytest.mark.parametrize("values", [[0.0], [2e-5] * 3, [1e-9, 1e9], [n % 7 for n in range(50_000)]])
def test_any_curve_stays_small_and_inside_its_frame(values):
    chart = charts.line_chart("t", [list(enumerate(values, start=1))], len(values), [])
    (line,) = chart.lines
    assert len(line.points) <= 400
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in line.points)
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) >= 2


def test_the_model_card_names_the_base_and_quotes_users_text():
    trained = run(spec=job_spec(lora={}, dataset={"uri": "a`b\n# c"}))
    usage = Usage("AutoModelForCausalLM", LoraSpec(), is_adapter=True)
    card = model_card(trained.record, trained.history, usage, trained.progress()).decode()
    header = yaml.safe_load(card.split("---")[1])
    assert (header["base_model"], header["library_name"]) == ("owner/base", "peft")
    assert "`` a`b # c ``" in card
    assert "2.0000 before, 1.5000 after" in card
