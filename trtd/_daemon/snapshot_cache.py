"""Keeps the model snapshots that a member has read, and surveys its host for the target's."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from trtd._core.targets import LaunchConfig
from trtd._findings import Finding
from trtd._planning.blocks import PlacementConstraints
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import Spec
from trtd._survey import snapshots
from trtd._survey.launch_settings import LaunchSettings
from trtd._survey.surveyor import Surveyor, SurveyResult

_UNNEEDED_KEPT = 2  # for reloads whose target has yet to arrive


class SnapshotCache:
    """The snapshots of the launch configs that this member may still need, by their keys."""

    def __init__(
        self,
        host: str,
        needed: Callable[[], Collection[str]],
        stored: Mapping[str, LaunchSettings] | None = None,
        inherited: Mapping[str, LaunchSettings] | None = None,
    ) -> None:
        """`needed` gives the keys of the snapshots to keep.

        `stored` and `inherited` are an earlier daemon's `settings()` and `in_use`: the first from
        the state folder, the second from the checkpoint.
        """
        self._host = host
        self._needed = needed
        self.in_use = dict(inherited or {})  # this host's settings for each snapshot
        self._inherited = frozenset(self.in_use)
        self._stored = {**(stored or {}), **self.in_use}
        self._snapshots: dict[str, ModelSnapshot] = {}
        self._surveyor: Surveyor | None = None
        self._subject: tuple[object, ...] = ()

    def get(self, key: str) -> ModelSnapshot | None:
        return self._snapshots.get(key)

    def put(self, key: str, snapshot: ModelSnapshot) -> None:
        self._snapshots.pop(key, None)
        self._snapshots[key] = snapshot
        needed = self._needed()
        for unused in [each for each in self._snapshots if each not in needed][:-_UNNEEDED_KEPT]:
            del self._snapshots[unused]
        known = {**self.in_use, key: LaunchSettings.of(snapshot.spec, self._host)}
        self.in_use = {k: each for k, each in known.items() if k in needed or k in self._snapshots}

    def settings(self, served: Iterable[LaunchConfig]) -> dict[str, LaunchSettings]:
        """Return this host's own settings for these launch configs, as far as it knows them."""
        read = {key: LaunchSettings.of(r.spec, self._host) for key, r in self._snapshots.items()}
        known = {**self._stored, **read}
        return {each.key: known[each.key] for each in served if each.key in known}

    def find(self, spec: Spec, launch_config: LaunchConfig) -> ModelSnapshot:
        """Return a launch config's snapshot as it served, whatever the spec says now. It blocks."""
        return self.get(launch_config.key) or snapshots.find(
            self._as_it_was(spec, launch_config), launch_config
        )

    async def survey(
        self,
        spec: Spec,
        target_config: LaunchConfig | None,
        conditions: tuple[Finding, ...],
        rejected: Collection[str] = (),
        own_ports: frozenset[int] = frozenset(),
    ) -> tuple[SurveyResult, LaunchConfig]:
        """Survey the host for the target, or with no target for the spec's own revision.

        Return the result with the launch config that it is for. While there are `rejected`
        revisions, the spec is that of a revision that was rolled back.
        """
        kept = self.get(target_config.key) if target_config else None
        is_earlier = target_config and (rejected or target_config.key in self._inherited)
        then = self._as_it_was(spec, target_config) if target_config and is_earlier else spec
        survey = await self._surveyor_for(then, target_config, kept, own_ports).survey(conditions)
        if survey.snapshot is None:
            constraints = PlacementConstraints(spec.head, spec.ranks_per_host)
            return survey, target_config or LaunchConfig(
                key="", revision="", constraints=constraints
            )
        if target_config is None and survey.snapshot.revision in rejected:
            # Under a key of its own: it may differ from what was kept only in `tritonserver`.
            return survey, LaunchConfig(key="rejected", revision=survey.snapshot.revision)
        launch_config = target_config or survey.snapshot.launch_config()
        # A reload may have put the target's snapshot here meanwhile.
        if target_config is None or self.get(launch_config.key) is None:
            self.put(launch_config.key, survey.snapshot)
        if target_config and kept is None:
            # Once more, since the host was judged by a spec that may not be the target's.
            return await self.survey(spec, target_config, conditions, rejected, own_ports)
        return survey, launch_config

    def _as_it_was(self, spec: Spec, launch_config: LaunchConfig) -> Spec:
        stored = self._stored.get(launch_config.key)
        return stored.applied_to(spec, self._host) if stored else spec

    def _surveyor_for(
        self,
        spec: Spec,
        target_config: LaunchConfig | None,
        kept: ModelSnapshot | None,
        own_ports: frozenset[int],
    ) -> Surveyor:
        """Reuse the last surveyor if it fits, so that a hung call does not get a second thread."""
        if self._surveyor is None or self._subject != (spec, target_config, kept, own_ports):
            self._subject = spec, target_config, kept, own_ports
            if kept:
                then = snapshots.for_launch(spec, kept, self._host)
                self._surveyor = Surveyor(then, self._host, read=kept.intact, own_ports=own_ports)
            else:
                find = partial(snapshots.find, spec, target_config) if target_config else None
                self._surveyor = Surveyor(spec, self._host, read=find, own_ports=own_ports)
        return self._surveyor
