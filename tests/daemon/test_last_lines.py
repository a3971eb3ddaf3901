"""The files in which a host keeps other hosts' last lines."""

import os
from pathlib import Path

from tests.hosts import waiting
from trtd._daemon import last_lines
from trtd._daemon.protocol import LastLines
from trtd._planning.names import Generation


def write(folder, host, number):
    lines = LastLines(host=host, generation=Generation(number, "h1", 1), at=0, lines=("a line",))
    last_lines.write(folder, lines)


def test_the_limit_holds_at_every_moment_while_several_hosts_send(tmp_path, monkeypatch):
    counts, replace = [], Path.replace

    def replace_and_count(draft, path):
        replace(draft, path)
        counts.append(len(os.listdir(path.parent)))

    monkeypatch.setattr(Path, "replace", replace_and_count)
    waiting.for_each("abcd", lambda host: [write(tmp_path, host, each) for each in range(40)])
    assert (len(counts), max(counts)) == (160, last_lines.KEPT)
    assert len(last_lines.read(tmp_path)) == last_lines.KEPT


def test_new_lines_of_the_same_generation_take_no_other_files_place(tmp_path):
    for number in (*range(last_lines.KEPT), 30):
        write(tmp_path, "a", number)
    assert len(last_lines.read(tmp_path)) == last_lines.KEPT
