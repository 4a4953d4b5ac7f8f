import json
import os

import pytest

from outrider import Engine, Model, OutriderError
from outrider.drafters.learned.trained import note_heads
from outrider.models.checkpoint import Checkpoint
from outrider.stored import Format, prompts_folder, tidy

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


@pytest.mark.parametrize("kind", ["mtp", "medusa", "eagle"])
def test_heads_that_a_later_release_trained_are_refused(target, folder, tmp_path, caplog, kind):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"outrider": {"version": 2}}))
    model = Model(target, cache_dir=tmp_path / "cache")
    note_heads(model.cache, Checkpoint.find(model, offline=True), kind, folder)
    for form in [f"{kind}:{folder}", *["mtp"] * (kind == "mtp")]:
        with pytest.raises(OutriderError, match=r"version 2.* up to version 1\. Upgrade"):
            Engine(model, drafters=form)
    Engine(model).close()
    assert "without the trained heads" in caplog.text and "version 2" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"version": 2, "size": 5}', 5),
        ('{"version": 1}', 7),
        ('{"version": 3, "size": 5}', None),
        ('{"size": 5}', None),
        ('{"version": 2}', None),
        ('{"version": [], "size": 5}', None),
        ('{"version": 2, "si', None),
        ("[]", None),
    ],
)
def test_a_record_is_migrated_and_a_later_or_damaged_one_is_skipped(tmp_path, text, expected):
    (path := tmp_path / "record").write_text(text)
    format = Format(version=2, migrations={1: {"size": 7}})
    assert format.read(path, lambda record: record["size"]) == expected


def test_a_record_is_written_with_its_version_and_as_private_as_its_format(tmp_path):
    format = Format("notes-v1", 3, private=True)
    format.write(path := format.path(tmp_path, "a"), {"size": 5})
    assert (tmp_path / "notes-v1/a").read_text() == '{"version": 3, "size": 5}'
    assert not path.stat().st_mode & 0o077
    format.try_write(path / "under a file", {})
    with pytest.raises(OutriderError, match="Cannot write"):
        format.write(path / "under a file", {})
