import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foredraft.core import disk_cache
from foredraft.core.disk_cache import DiskEntry

ENTRY = DiskEntry("table", 1, "abc")
VALUES = np.arange(100, dtype=np.int32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_read_only_under_its_own_kind_version_and_key():
    assert ENTRY.write({"values": VALUES})
    assert ENTRY.read()["values"].tolist() == VALUES.tolist()
    for other in [("other", 1, "abc"), ("table", 2, "abc"), ("table", 1, "abd")]:
        assert DiskEntry(*other).read() is None


def test_no_changed_byte_or_cut_gives_other_values():
    ENTRY.write({"values": VALUES})
    whole, refused = ENTRY.path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        ENTRY.path.write_bytes(whole[:at])
        assert ENTRY.read() is None
        ENTRY.path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        values = (ENTRY.read() or {}).get("values")
        assert values is None or values.tolist() == VALUES.tolist()
        refused += values is None
    assert refused > VALUES.nbytes // 3


def test_a_pickle_is_not_loaded(folder):
    folder.mkdir()
    np.savez(ENTRY.path, values=np.array([{}], object))
    assert ENTRY.read() is None


def test_a_folder_that_cannot_be_made_gives_a_warning(folder, caplog):
    folder.write_text("a file")
    assert not ENTRY.write({"values": VALUES})
    assert ENTRY.read() is None
    assert "FOREDRAFT_CACHE" in caplog.text


def test_a_full_disk_leaves_the_old_entry_and_no_partial_file(folder, monkeypatch, caplog):
    def fill(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    ENTRY.write({"values": VALUES})
    monkeypatch.setattr(np, "savez", fill)
    assert not ENTRY.write({"values": VALUES + 1})
    assert ENTRY.read()["values"][0] == 0
    assert list(folder.iterdir()) == [ENTRY.path]
    assert "No space left" in caplog.text


def test_writers_at_once_leave_one_whole_entry():
    def write_and_read(number):
        assert ENTRY.write({"values": np.full(50_000, number)})
        return len(set(ENTRY.read()["values"].tolist()))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_and_read, range(20))) == {1}


def test_the_least_recently_used_and_the_abandoned_go_but_never_the_users_files(
    folder, monkeypatch
):
    entries = [DiskEntry("table", 1, str(number)) for number in range(3)]
    entries[0].write({"values": VALUES})
    entries[1].write({"values": VALUES})
    killed, writing = folder / "a.foredraft.partial", folder / "b.foredraft.partial"
    for path in (killed, writing, own := folder / "own.npz"):
        path.write_bytes(b"x" * 5000)
    for age, path in enumerate([entries[0].path, entries[1].path, killed, own]):
        os.utime(path, (age, age))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2 * entries[0].path.stat().st_size)
    entries[0].read()
    entries[2].write({"values": VALUES})
    assert set(folder.iterdir()) == {entries[0].path, entries[2].path, writing, own}
