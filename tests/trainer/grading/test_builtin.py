import pytest

from finetune_trainer.grading.builtin import UnusableExpectedAnswer, is_right

CASES = {
    "exact-match": [
        (" card_lost\n", "card_lost ", True),
        ("Card_lost", "card_lost", False),
        ("a  b", "a b", False),
        ("<think>no</think>\n\nyes", "yes", True),
        ("the template opened it</think>yes", "<think>why</think>\nyes", True),
    ],
    "contains": [
        ("It is Paris.", "Paris", True),
        ("It is paris.", "Paris", False),
        ("<think>Paris?</think>Rome", "Paris", False),
        ("<think>Paris, or", "Paris", False),
    ],
    "number": [
        ("3 boxes of 24 make 72.", "3 * 24 = <<3*24=72>>72\n#### 72", True),
        ("72, or maybe 73", "72", False),
        ("$1,234.50", "1234.5", True),
        (r"\boxed{1{,}000}", "1000", True),
        ("1,2,3", "3", True),
        ("12,3456", "3456", True),
        ("-5", "5", False),
        ("a loss of -$5", "\u22125", True),
        ("pages 3-5", "5", True),
        (".5", "0.50", True),
        ("well...5", "5", True),
        ("3/2", "1/2", False),
        (r"-\frac{1}{2}", "-0.5", True),
        ("1e3", "1000", True),
        ("9007199254740993", "9007199254740992", False),
        ("9" * 5000, "9", False),
        ("none", "0", False),
    ],
    "math": [
        (r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", True),
        (r"\boxed{1+x^2}", "x^2+1", True),
        ("y^2+1", "x^2+1", False),
        (r"2\sqrt{2}", r"\sqrt{8}", True),
        (r"2\sqrt{3}", r"2\sqrt{2}", False),
        ("The answer is 72.", "She sold 48/2 = <<48/2=24>>24, for $3.\n#### 72", True),
        ("A: 7", "7", True),
        ("So, 7", "7", True),
        ("It is 1000", "1,000", True),
        ("(1, 2)", "(2, 1)", False),
        ("I do not know", "4", False),
        ("", "4", False),
    ],
    "json": [
        ('{"b": [1.0], "a": null}', '{"a": null, "b": [1]}', True),
        ('Here:\n```json\n{"a": 1}\n```', '{"a": 1}', True),
        ('{"a": true}', '{"a": 1}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1} and more', '{"a": 1}', False),
        ("not JSON", "null", False),
        ('{"a": 1}', None, True),
        ('{"a": NaN}', None, False),
        ("[" * 100_000, None, False),
    ],
}


@pytest.mark.parametrize("builtin", CASES)
def test_answers_are_judged(builtin):
    assert [case for case in CASES[builtin] if is_right(builtin, None, *case[:2]) != case[2]] == []


@pytest.mark.parametrize(
    ("pattern", "answer", "expected", "right"),
    [
        (r"\d{3}", "call 555 now", None, True),
        (r"^\d{3}$", "call 555 now", None, False),
        (r"Answer: (\w+)", "Answer: B", "B", True),
        (r"Answer: (\w+)", "Answer: B", "Since x. Answer: B", True),
        (r"Answer: (\w+)", "Answer: C", "Answer: B", False),
        (r"Answer: (\w+)", "B", "B", False),
        (r"\((\w)\)|(\w)\.", "B.", "B", True),
        (r"^yes", "<think>hm</think>\nyes", None, True),
        (r"^<think>.+</think>", "<think>hm</think>yes", None, True),
    ],
)
def test_regex(pattern, answer, expected, right):
    assert is_right("regex", pattern, answer, expected) == right


@pytest.mark.parametrize(
    ("builtin", "pattern", "expected"),
    [
        ("exact-match", None, None),
        ("contains", None, " "),
        ("number", None, "many"),
        ("math", None, "no idea"),
        ("json", None, "{'a': 1}"),
        ("regex", "(a)", None),
    ],
)
def test_an_unusable_expected_answer_is_an_error_and_not_a_wrong_answer(builtin, pattern, expected):
    with pytest.raises(UnusableExpectedAnswer):
        is_right(builtin, pattern, "1", expected)
