"""What is trained in torch is what the core then runs."""

import numpy as np
import pytest
import torch

from outrider import Engine, Sampling
from outrider.drafters import Mtp
from outrider.training import job
from outrider.training.mtp import MtpStudent
from outrider.training.recorder import Recorder
from outrider.training.student import Lesson, Teacher
from tests import tiny
from tests.drafters.test_references import logits_of

FAMILIES = ["llama", "qwen2", "qwen3_5_text", "gemma2", "phi3", "lfm3", "mixtral", "gpt2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layer_in_training_gives_the_logits_of_the_layer_that_is_written(family, tmp_path):
    model, cpu = tiny.save(tiny.RANDOM_MODELS[family](), tmp_path), torch.device("cpu")
    engine = Engine(model, drafters=(recorder := Recorder()), draft_tokens=0, threads=1)
    engine.generate(list(range(5, 205)), Sampling(max_tokens=4, min_tokens=4, seed=0))
    example = recorder.take(0)
    lesson = Lesson.of(example, 0, cpu)
    student = MtpStudent(Teacher.of(recorder.host, [example], cpu), [lesson]).requires_grad_(False)
    for matrix in student.matrices:  # some begin as zeros
        matrix += torch.randn(matrix.shape, generator=torch.manual_seed(0)) * 0.03
    job._write(student, tmp_path / "mtp", "tiny", 0, private=False)
    normed, found = student.outputs(lesson, lesson.final[:-1])[-1:].numpy(), []

    class Watched(Mtp):
        def guess_many(self, asks):
            if len(asks[0].text.tokens) == len(lesson.tokens) and not asks[0].path:
                found.extend(logits_of(self, asks[:1]))
            return [[] for _ in asks]

    watched = Engine(model, drafters=Watched(tmp_path / "mtp"), draft_tokens=1, threads=1)
    watched.generate(list(range(5, 205)), Sampling(max_tokens=8, min_tokens=8, seed=0))
    expected = recorder.host.runtime.multiply(normed, recorder.host.runner.output_head())[0]
    assert np.std(found[0] - expected) < 0.05 * expected.std()
