"""What a member keeps on disk. The files in formats/ must open in every later release."""

import asyncio
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from trtd._aio import with_timeout
from trtd._core.persistent_state import PersistentState
from trtd._daemon import records
from trtd._daemon.store import Store
from trtd._planning.names import Generation

VERSION_1 = Path(__file__).parent / "formats/1"


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def loaded(folder):
    store = Store(folder)
    store.load()
    return store


def numbered(incident, number):
    fault = msgspec.structs.replace(incident.fault, generation=Generation(number, "gpu01", 1))
    return msgspec.structs.replace(incident, fault=fault)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "state")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("state.json", records.State),
        ("state-after-a-rollback.json", records.State),
        ("exit.json", records.ExitRecord),
        ("incidents/7-gpu01-1a2b.json", records.IncidentRecord),
    ],
)
def test_version_1_opens_whole(name, kind):
    read = msgspec.json.encode(records.read(VERSION_1 / name, kind))
    assert holds(msgspec.json.decode(read), msgspec.json.decode((VERSION_1 / name).read_bytes()))


def test_the_incarnation_grows_even_if_the_clock_has_gone_back(folder):
    assert loaded(folder).incarnation == 4_000_000_000_001


def test_a_file_cut_anywhere_is_set_aside_with_a_warning(folder):
    whole = (folder / "state.json").read_bytes().rstrip()
    for damaged in [
        *(whole[:n] for n in range(0, len(whole), 97)),
        b"\0" * 9,
        b"\xff{",
        b'{"version": 2}',
    ]:
        (folder / "state.json").write_bytes(damaged)
        store = loaded(folder)
        assert (store.persistent, store.damage.cause) == (PersistentState(), "state-damaged")
        (kept,) = folder.glob("*.unreadable")
        assert kept.read_bytes() == damaged
        kept.unlink()


def test_a_write_that_fails_leaves_the_old_file(folder):
    before = (folder / "state.json").read_bytes()
    (folder / ".state.json.new").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        records.write(
            folder / "state.json",
            records.State(version=1, incarnation=1, persistent=PersistentState()),
        )
    assert (folder / "state.json").read_bytes() == before


def test_what_cannot_be_saved_is_kept_and_saved_later(tmp_path):
    incident = loaded(VERSION_1).persistent.incident
    (tmp_path / "state").touch()  # in the folder's way

    async def scenario():
        store, warnings = loaded(tmp_path / "state/host"), asyncio.Queue()
        keeping = asyncio.create_task(store.keep(lambda _, finding: warnings.put_nowait(finding)))
        store.remember(PersistentState(drained=True, incident=incident))
        assert (await warnings.get()).cause == "state-unwritable"
        assert await store.incidents() == [incident]
        (tmp_path / "state").unlink()
        while await warnings.get():
            pass
        keeping.cancel()

    asyncio.run(with_timeout(scenario(), 60))
    assert loaded(tmp_path / "state/host").persistent.drained
    assert records.read_incidents(tmp_path / "state/host/incidents") == [incident]


def test_only_the_newest_incidents_are_kept(tmp_path):
    incident = loaded(VERSION_1).persistent.incident
    for number in range(1, records.KEPT_INCIDENTS + 4):
        records.write_incident(tmp_path, numbered(incident, number))
        os.utime(tmp_path / f"{number}-gpu01-1.json", (number, number))
    kept = sorted(each.generation.number for each in records.read_incidents(tmp_path))
    assert kept == list(range(4, records.KEPT_INCIDENTS + 4))
