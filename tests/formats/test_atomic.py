import errno
import os

import pytest

from vkbackend.errors import Error
from vkbackend.formats.atomic import atomic_path


def test_two_writers_each_leave_a_whole_file(tmp_path):
    target = tmp_path / "out"
    with atomic_path(target) as first:
        first.write_text("first")
        assert not target.exists()
        with atomic_path(target) as second:
            second.write_text("second")
        assert target.read_text() == "second"
    assert target.read_text() == "first"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Disk full"), Error)]
)
def test_a_failure_keeps_the_old_file(fault, raised, tmp_path):
    target = tmp_path / "out"
    target.write_text("old")
    with pytest.raises(raised), atomic_path(target) as temporary:
        temporary.write_text("half")
        raise fault
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")
def test_a_private_file_stays_private_and_a_read_only_one_stays(tmp_path, monkeypatch):
    target = tmp_path / "out"
    target.touch(0o600)
    with atomic_path(target) as temporary:
        temporary.write_text("new")
    assert target.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions don't stop root
    with pytest.raises(Error, match="read-only"), atomic_path(target):
        pytest.fail("the work started")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("name", ["absent/out", "."])
def test_an_unusable_destination_fails_before_the_work(name, tmp_path):
    with pytest.raises(Error, match="can't write"), atomic_path(tmp_path / name):
        pytest.fail("the work started")


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links and named pipes")
def test_links_and_pipes_are_not_replaced(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("real")
    with atomic_path(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "real").read_text() == "new"
    os.mkfifo(pipe)
    with atomic_path(pipe) as temporary:
        assert temporary == pipe
    assert pipe.is_fifo()
