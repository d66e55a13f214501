import os
import subprocess
import sys
import time
from textwrap import dedent

import psutil
import pytest

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.grading import Grader
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.grading import process
from finetune_trainer.grading.graders import Graders, check_failures
from finetune_trainer.grading.grades import Completion, Grade


def answers(*texts, prompt="Q", **columns):
    rows = [
        PromptRow(
            file="rows.jsonl",
            line=line,
            place=f"rows.jsonl, line {line}",
            example=0,
            prompt_ids=[1],
            prompt=prompt,
            expected="yes",
            columns=columns,
        )
        for line in range(1, len(texts) + 1)
    ]
    return [Completion(row, text, [7, 8]) for row, text in zip(rows, texts, strict=True)]


@pytest.fixture
def grade(tmp_path):
    def grade(source, completions, function="rewards:f", **settings):
        (tmp_path / "rewards.py").write_text(dedent(source).lstrip())
        with Graders([Grader(function=function, **settings)], tmp_path) as graders:
            return graders.grade(completions, step=3, total_steps=10)

    return grade


def has_ended(pid):
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_the_score_is_the_weighted_sum_of_the_graders_that_apply(tmp_path):
    (tmp_path / "r.py").write_text("def exact_match(completions): return [4, None, float('nan')]")
    specs = [Grader(builtin="exact-match"), Grader(function="r:exact_match", weight=0.5)]
    with Graders(specs, tmp_path) as graders:
        grades = graders.grade(answers("yes", "no", "yes"), step=0, total_steps=1)
        assert graders.grade([], step=0, total_steps=1) == []
    assert [grade.score for grade in grades] == [3, 0, 1]
    assert grades[1] == Grade(score=0, scores={"exact-match": 0, "exact_match-2": None})


def test_a_function_gets_the_keywords_of_trl(grade):
    source = """
        def f(prompts, completions, completion_ids, solution, trainer_state, log_metric, log_extra, **others):
            log_metric("a", 1), log_extra("b", [1])
            print('{"scores": [5]}')
            assert prompts == [[{"role": "user", "content": "Q"}]]
            assert completions == [[{"role": "assistant", "content": "A"}]]
            assert (completion_ids, solution, others) == ([[7, 8]], [{"x": 1}], {"expected": ["yes"]})
            return [trainer_state.global_step / trainer_state.max_steps]
    """
    [result] = grade(source, answers("A", prompt=[{"role": "user", "content": "Q"}], solution={"x": 1}))
    assert (result.error, result.score) == (None, 0.3)


KINDS = """
    import asyncio, functools
    def plain(completions, factor=1): return (len(text) * factor for text in completions)
    async def awaited(completions, **_):
        await asyncio.sleep(0)
        return plain(completions)
    class Judge:
        async def __call__(self, completions): return plain(completions)
        def method(self, completions): return plain(completions)
    instance = Judge()
    partial = functools.partial(plain, factor=1)
    @functools.wraps(plain)
    def decorated(*args, **keywords): return plain(*args, **keywords)
    @functools.wraps(lambda text: 0)
    def batched(**keywords): return plain(keywords["completions"])
"""


@pytest.mark.parametrize("name", ["plain", "awaited", "instance", "instance.method", "partial", "decorated", "batched"])
def test_kinds_of_callables(grade, name):
    assert [each.score for each in grade(KINDS, answers("a", "bb"), f"rewards:{name}")] == [1, 2]


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("1 / 0", "rewards.py, line 4: ZeroDivisionError"),
        ("return 1.0", "rewards.py, line 2: it returned the float 1.0, not a list"),
        ("return []", "a list of length 0, but `completions` has length 1"),
        ("return ['1'] * len(completions)", "holds the str '1'"),
        ("return [float('inf')] * len(completions)", "it returned inf"),
        ("sys.exit(0)", "line 4: it called sys.exit(0)"),
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), 11)", "Segmentation fault"),
        ("time.sleep(600)", "timed out after 1 s"),
    ],
)
def test_a_failure_is_named_and_stays_with_its_row(grade, statement, error):
    source = f"""
        import os, sys, time
        def f(completions):
            if "bad" in completions:
                {statement}
            return [1] * len(completions)
    """
    grades = grade(source, answers("a", "bad", "c"), timeout_seconds=1 if "sleep" in statement else 60)
    assert [each.score for each in grades] == [1, None, 1]
    assert error in grades[1].error


def test_a_list_that_is_too_short_is_not_excused_by_the_single_retries(grade):
    errors = {each.error for each in grade("def f(): return [1]", answers("a", "b"))}
    assert errors == {"f: rewards.py, line 1: it returned a list of length 1, but `completions` has length 2"}


def test_a_grader_that_takes_too_much_memory_is_killed(grade, monkeypatch):
    monkeypatch.setattr(process, "_LEAST_MEMORY", 0)
    monkeypatch.setattr(process, "free_memory", lambda: 200 * 2**20)
    [result] = grade("import time\ndef f(): kept = b'x' * 2**27; time.sleep(600)", answers("a"))
    assert "it used more than 0.1 GiB" in result.error


def test_a_built_in_grader_has_the_time_limit_too():
    with Graders([Grader(builtin="regex", pattern="(?:a+)+$", timeout_seconds=1)], None) as graders:
        assert "timed out" in graders.grade(answers("a" * 60 + "b"), step=0, total_steps=1)[0].error


def test_a_grader_that_always_hangs_is_called_a_few_times_and_killed_with_its_children(grade, tmp_path):
    source = f"""
        import subprocess
        def f():
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            print(child.pid, file=open({str(tmp_path / "pids")!r}, "a"), flush=True)
            child.wait()
    """
    completions = answers(*"x" * 40)
    grades = grade(source, completions, timeout_seconds=1)
    children = (tmp_path / "pids").read_text().split()
    assert len(children) <= 4
    assert all(has_ended(int(pid)) for pid in children)
    with pytest.raises(JobError, match=r"40 of 40 .* rows.jsonl, line 1: f: it timed out") as failure:
        check_failures(completions, grades)
    assert failure.value.reason == Reason.GRADER_FAILED


def test_a_few_adjacent_rows_that_crash_a_grader_leave_the_others_their_scores(grade):
    source = "import os\ndef f(completions): return [os._exit(1) if text == 'b' else 1 for text in completions]"
    completions = answers(*"abbb", *"a" * 96)
    grades = grade(source, completions)
    assert [each.score for each in grades] == [1, None, None, None, *[1] * 96]
    check_failures(completions, grades)


@pytest.mark.parametrize(("slow_seconds", "called"), [(0, 10), (600, 400)])
def test_a_grader_that_is_slow_to_fail_is_not_called_for_every_row(grade, monkeypatch, slow_seconds, called):
    monkeypatch.setattr("finetune_trainer.grading.graders._SLOW_FAILURE_SECONDS", slow_seconds)
    grades = grade("def f(): raise OSError('the judge is down')", answers(*"x" * 400))
    assert all("the judge is down" in each.error for each in grades)
    assert sum("it was not called" not in each.error for each in grades) == called


def test_a_grader_and_its_children_die_with_the_rank(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, re, subprocess\n"
        "print(os.getpid(), subprocess.Popen(['sleep', '600']).pid)\n"
        "re.match('(a+)+$', 'a' * 60 + 'b')"
    )
    script = f"""
        import sys, threading
        from finetune_trainer.grading.process import GraderProcess
        GraderProcess({str(tmp_path)!r}, threading.Event()).ask({{"grader": {{"function": "r:f"}}}}, 600)
    """
    with subprocess.Popen([sys.executable, "-c", dedent(script)], stderr=subprocess.PIPE) as rank:
        pids = [int(pid) for pid in rank.stderr.readline().split()]
        rank.kill()
    assert [has_ended(pid) for pid in pids] == [True, True]


def test_a_grader_is_not_a_rank(grade, monkeypatch):
    added = {"HF_HUB_OFFLINE": "1", "FINETUNE_RANK_DEFAULTS": "HF_HUB_OFFLINE"}
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0", "KEY": "k", **added}.items():
        monkeypatch.setenv(name, value)
    source = """
        import os, sys
        def f():
            assert not {"RANK", "WORLD_SIZE", "HF_HUB_OFFLINE"} & set(os.environ)
            assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["KEY"]) == ("", "k")
            assert not {"torch", "pydantic"} & set(sys.modules)
            return [os.getpid()]
    """
    [result] = grade(source, answers("a"))
    assert result.error is None
    assert result.score != os.getpid()


def test_random_scores_repeat(grade):
    source = "import random\ndef f(completions): return [random.random() + hash(c) % 9 for c in completions]"
    first, second = (grade(source, answers(*"x" * 40)) for _ in range(2))
    assert first == second
    assert len({each.score for each in first}) == 40


def test_the_answers_to_one_row_arrive_in_one_call(grade):
    completions = [answer for answer in answers(*"abc") for _ in range(12)]
    grades = grade("def f(completions): return [completions.count(c) for c in completions]", completions)
    assert {each.score for each in grades} == {12}


ONE = b"def f(): return [1]\n"


@pytest.mark.parametrize(
    ("files", "module"),
    [
        ({"my-rewards.py": b"\xef\xbb\xbfdef f():\r\n    return [1]\r\n"}, "my-rewards"),
        ({"math.py": b"import math, statistics\ndef f(): return [math.cos(0)]"}, "math"),
        ({"r.py": b"from yaml import f", "yaml.py": ONE}, "r"),
        ({"r.py": b"from .other import f", "other.py": ONE, "__init__.py": b""}, "r"),
        ({"a/b.py": b"from .c import f", "a/c.py": ONE}, "a.b"),
        ({"r.py": b"def f(): open('log', 'w'); return [int(open('n.txt').read())]", "n.txt": b"1"}, "r"),
    ],
)
def test_layouts_of_code(tmp_path, files, module):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    before = set(tmp_path.rglob("*"))
    with Graders([Grader(function=f"{module}:f")], tmp_path) as graders:
        assert graders.grade(answers("a"), step=0, total_steps=1) == [Grade(score=1, scores={"f": 1})]
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_code_in_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    (tmp_path / "r.py").write_text("def f(): return [len('café')]", encoding=encoding)
    with Graders([Grader(function="r:f")], tmp_path) as graders, pytest.raises(JobError, match="as UTF-8"):
        graders.grade(answers("a"), step=0, total_steps=1)


def test_a_function_may_come_from_an_installed_module(tmp_path, monkeypatch):
    (tmp_path / "installed.py").write_bytes(ONE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Graders([Grader(function="installed:f")], None) as graders:
        assert graders.grade(answers("a"), step=0, total_steps=1)[0].score == 1


@pytest.mark.parametrize(("failed", "count", "fails"), [(1, 4, False), (5, 100, False), (6, 100, True), (1, 1, True)])
def test_the_share_of_failures_that_is_allowed(failed, count, fails, caplog):
    grades = [Grade(score=None, scores={}, error="f: boom")] * failed + [Grade(score=1, scores={})] * (count - failed)
    if fails:
        with pytest.raises(JobError, match=f"{failed} of {count} answers"):
            check_failures(answers(*"x" * count), grades)
    else:
        check_failures(answers(*"x" * count), grades)
    assert "rows.jsonl, line 1: f: boom" in caplog.text
