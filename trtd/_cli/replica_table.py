"""The replicas' part of `trtctl status`: a table of them, and what those in trouble are doing."""

from collections.abc import Sequence

from trtd._cli import output
from trtd._core.view import ReplicaView, View
from trtd._spec.hostlist import fold
from trtd._words import count, one_line, spans

_COLUMNS = ("REPLICA", "STATE", "REVISION", "GENERATION", "HOSTS", "HTTP", "NOTE")
_FEW = 8  # with more entries, those that are alike share a row


def lines(view: View, *, every: bool) -> list[str]:
    """Return the table, and a sentence for each copy that does not serve.

    With many replicas both are shortened, unless `every` one is wanted.
    """
    is_short = not every and len(view.replicas) > _FEW
    groups: dict[object, list[ReplicaView]] = {}
    for place, each in enumerate(view.replicas):
        alike = (each.state, each.revision, _note(view, each), each.failures and place)
        groups.setdefault(alike if is_short else place, []).append(each)
    rows = [_row(view, group) for group in groups.values()]
    columns = _COLUMNS if any(row[-1] for row in rows) else _COLUMNS[:-1]
    shown = output.table(columns, [row[: len(columns)] for row in rows])

    others = [each for each in view.replicas if each.state != "serving" and each.head]
    others.sort(key=lambda each: -each.failures)
    told = [_sentence(each) for each in others[: _FEW if is_short else None]]
    told = [sentence for sentence in told if sentence not in view.summary]
    if is_short and (len(rows) < len(view.replicas) or len(others) > _FEW):
        told.append("`trtctl status --all` shows each replica by itself.")
    return [*shown, *([""] if told else []), *told]


def _row(view: View, group: Sequence[ReplicaView]) -> list[str]:
    first = group[0]
    generations = sorted({each.generation for each in group if each.generation})
    return [
        spans(sorted({each.replica for each in group})),
        first.state,
        first.revision or "",
        f"up to {generations[-1]}" if len(generations) > 1 else spans(generations),
        fold(dict.fromkeys(host for each in group for host in each.hosts)),
        (first.endpoints.http or "") if len(group) == 1 else "",
        _note(view, first),
    ]


def _note(view: View, each: ReplicaView) -> str:
    if each.head is None:
        return "has no hosts"
    if each.is_retiring:
        return "retiring"
    if each.failures and each.state != "serving":
        return f"{count(each.failures, 'failure')} in a row"
    if not each.is_updated:
        return "to be replaced"
    if view.rollout is None:
        return ""
    return "up to date" if each.state == "serving" else "new"


def _sentence(each: ReplicaView) -> str:
    text = f"Replica {each.replica}: {each.summary}"
    if each.retry_at:
        text += f" The next launch is {output.next_launch(each.retry_at)}."
    return one_line(text)
