import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from outrider import OutriderError
from outrider.files.writing import make_private, write_whole

WRITER = """
import os, sys
from pathlib import Path
from outrider.files.writing import write_whole

if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with write_whole(Path(sys.argv[1])) as file:
    file.write(b"theirs")
    print(flush=True)
    input()
"""


@pytest.fixture(params=["unnamed", "named"], autouse=True)
def system(request, monkeypatch):
    """Without O_TMPFILE, Linux writes as macOS and network file systems do."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif not hasattr(os, "O_TMPFILE"):
        pytest.skip("needs Linux")
    umask = os.umask(0o022)
    yield request.param
    os.umask(umask)


def write(path, data=b"new", **options):
    with write_whole(path, **options) as file:
        file.write(data)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def halfway(path, system):
    """Start a process that has written to the file, and finishes it when it is sent a line."""
    command = [sys.executable, "-c", WRITER, path, system]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline() == b"\n"
    return writer


def test_a_private_file_is_its_owners_alone_from_the_first_byte(tmp_path):
    write(path := tmp_path / "file")
    assert mode(path) == 0o644
    with write_whole(path, private=True) as file:
        assert mode(file.fileno()) == 0o600
    assert mode(path) == 0o600


@pytest.mark.parametrize("kept", [0o600, 0o640, 0o664, 0o444, 0o755], ids=oct)
def test_replacing_a_file_keeps_its_mode(tmp_path, kept):
    write(path := tmp_path / "file", b"old")
    path.chmod(kept)
    with write_whole(path) as file:
        assert mode(file.fileno()) & 0o077 & ~kept == 0
        file.write(b"new")
    assert (mode(path), path.read_bytes()) == (kept, b"new")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_replacing_a_file_keeps_its_owner_and_group(tmp_path):
    write(path := tmp_path / "file")
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_groups_rights_do_not_pass_to_another_group(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    write(path := tmp_path / "file")
    path.chmod(0o664)
    monkeypatch.setattr(os, "fchown", refuse)
    write(path)
    assert mode(path) == 0o644


def test_a_link_stays_and_the_file_that_it_leads_to_is_replaced(tmp_path):
    (real := tmp_path / "elsewhere/file").parent.mkdir()
    (link := tmp_path / "link").symlink_to("elsewhere/file")
    write(link, b"first")
    assert real.read_bytes() == b"first"
    write(link, b"second", private=True)
    assert link.is_symlink() and (real.read_bytes(), mode(real)) == (b"second", 0o600)


def test_a_pipe_or_a_folder_is_refused_and_left_as_it_is(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe", 0o644)
    with pytest.raises(OutriderError, match="it is a device or a pipe"):
        write(pipe)
    with pytest.raises(OutriderError, match="it is a folder"):
        write(tmp_path)
    make_private(pipe)
    assert pipe.is_fifo() and mode(pipe) == 0o644


def test_a_writer_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write(path := tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), write_whole(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_library_may_open_the_file_by_name_and_that_may_be_the_longest(tmp_path):
    with write_whole(path := tmp_path / ("é" * 127)) as file:
        Path(file.name).write_bytes(b"new")
    assert path.read_bytes() == b"new"


def test_what_a_killed_writer_left_never_exists_or_is_removed_by_the_next(tmp_path, system):
    with halfway(path := tmp_path / "a [1].gguf", system) as writer:
        writer.kill()
    assert bool(list(tmp_path.iterdir())) == (system == "named")
    (tmp_path / "a [1].gguf.0a1b2c3d.partial").write_bytes(b"as earlier releases left them")
    (not_ours := tmp_path / "b.gguf.0a1b2c3d.partial").write_bytes(b"another program's")
    write(path)
    assert sorted(tmp_path.iterdir()) == [path, not_ours]


def test_a_live_writer_of_the_same_file_is_not_harmed(tmp_path, system):
    with halfway(path := tmp_path / "file", system) as writer:
        write(path, b"ours")
        assert path.read_bytes() == b"ours"
        writer.communicate(b"\n")
    assert writer.returncode == 0
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"theirs"
