import os

import pytest

from outrider import Engine, Model
from outrider.models.cache_upkeep import prompts_folder, tidy

LABEL, PAGE = "Any-Model-0123456789abcdef", "0a" * 20


def make(cache, *names):
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_bytes(b"text")
        (cache / name).chmod(0o644)
        (cache / name).parent.chmod(0o755)
    return [cache / name for name in names]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_loading_any_model_closes_users_text_to_others(target, tmp_path, backend):
    files = make(tmp_path, f"training-v2/{LABEL}-0a/0.safetensors", f"heads/{LABEL}-mtp/a")
    Engine(Model(target, cache_dir=tmp_path, backend=backend), drafters="none").close()
    assert not any(path.stat().st_mode & 0o077 for file in files for path in (file, file.parent))


def test_what_no_one_will_read_again_goes_and_nothing_else(tmp_path):
    dead = make(
        tmp_path,
        f"prompts-v1/{PAGE}",
        f"prompts-v2/0.1.9/{PAGE}",
        f"training-v1/{LABEL}-0a/0.safetensors",
    )
    alive = make(tmp_path, prompts_folder(tmp_path) / PAGE, f"training-v2/{LABEL}-0a/0.safetensors")
    tidy(tmp_path)
    assert not any(file.parent.exists() for file in dead)
    assert all(file.exists() for file in alive)


@pytest.mark.parametrize("name", ["prompts-v1", "training-v1", "training-v2", "heads"])
def test_others_files_in_a_linked_folder_stay_as_they_are(tmp_path, name):
    (theirs,) = make(tmp_path, "disk/photos/1.png")
    (cache := tmp_path / "cache").mkdir()
    (cache / name).symlink_to(tmp_path / "disk")
    tidy(cache)
    assert theirs.stat().st_mode & 0o044 and theirs.parent.stat().st_mode & 0o055


def test_partial_files_go_once_no_writer_can_be_at_them(tmp_path):
    fresh, *idle = make(
        tmp_path,
        f"weights-v2/{LABEL}.q4.0a1b2c3d.partial",
        f"weights-v2/{LABEL}.q8.0a1b2c3d.partial",
        f"training-v2/{LABEL}-0a/mtp.resume.0a1b2c3d.partial",
    )
    for file in idle:
        os.utime(file, (0, 0))
    tidy(tmp_path)
    assert list(tmp_path.rglob("*.partial")) == [fresh]
