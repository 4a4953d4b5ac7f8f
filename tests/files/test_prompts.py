import pytest

from outrider import OutriderError
from outrider.bench.comparison import Answer, Comparison, Run
from outrider.prompt_files import read_prompts

LINES = ['{"task": "a", "prompt": "Grüße\u2028"}', "", '  {"Prompt": "two", "extra": 1}', ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_ordinary_files_just_work(tmp_path, encoding, line_end):
    (file := tmp_path / "p.jsonl").write_bytes(line_end.join(LINES).encode(encoding))
    found = [(line.task, line.prompt) for line in read_prompts(file)]
    assert found == [("a", "Grüße\u2028"), ("all", "two")]


@pytest.mark.parametrize("line", [b"{oops", b"[1]", b'{"prompt": " "}', b'{"prompt": 3}', b"\xff"])
def test_a_bad_line_is_named_by_number(tmp_path, line):
    (file := tmp_path / "p.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(OutriderError, match="line 3"):
        read_prompts(file)


def test_a_role_is_read_whatever_its_case_and_spaces(tmp_path):
    (file := tmp_path / "p.json").write_text('[{"messages": [{"Role": "User ", "Content": "Hi"}]}]')
    assert read_prompts(file)[0].prompt == [{"role": "user", "content": "Hi"}]


def test_our_own_prompts_cover_eight_tasks():
    assert len({line.task for line in read_prompts()}) == 8


def test_speed_is_pooled_within_a_task_and_geometric_across_tasks():
    timings = [("a", 11, 1), ("a", 31, 9), ("b", 17, 1), ("never decoded", 1, 0)]
    runs = [Run("m", task, 0, Answer([0] * n, 1, seconds)) for task, n, seconds in timings]
    assert Comparison(runs).speed("m") == pytest.approx((4 * 16) ** 0.5)
