"""The part of the server interface that concerns the model, for servers of Hugging Face models."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

from trtd._core.targets import ModelSource
from trtd._findings import Finding, TrtdError, errors
from trtd._planning.model_facts import Probe, Shape
from trtd._servers.huggingface import folder, hub, hub_findings, options, reader, revision
from trtd._servers.huggingface.hub_cache import HubModel
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.needs import needs_of
from trtd._servers.huggingface.options import Options
from trtd._servers.huggingface.reader import ModelFiles
from trtd._servers.huggingface.settings import ServerSettings
from trtd._servers.interface import Server, WatcherT
from trtd._servers.reading import files
from trtd._servers.reading.collector import FindingCollector
from trtd._servers.snapshot import ModelSnapshot
from trtd._spec.schema import Spec


class HuggingFaceServer(Server[HuggingFaceModel, WatcherT]):
    """A server whose model is a Hugging Face folder or a name on the hub."""

    @abstractmethod
    def review_settings(self, spec: Spec, options: Options) -> Iterable[Finding]:
        """Return what is wrong with `server_args`, `env` and the options file for this server.

        An error refuses the model. `spec.openai.where` and `options.where` give the places.
        """

    @abstractmethod
    def probe_for(self, spec: Spec, options: Options) -> Probe:
        """Return the request for one token of the model `spec.openai.model_name`."""

    def read_model(
        self, spec: Spec, review_shape: Callable[[Shape], Iterable[Finding]] = lambda _: ()
    ) -> HuggingFaceModel:
        collector = FindingCollector(spec.waive)
        collector.add_if_refused(review_shape(shape_of(spec)))
        return self._read(self._settings(spec, collector), collector, None)

    def take_snapshot(self, spec: Spec, source: ModelSource | None = None) -> ModelSnapshot:
        spec = revision.leading_to(source, spec) if source else spec
        return revision.snapshot_of(spec, self.read_model(spec))

    def fetch_snapshot(
        self, spec: Spec, source: ModelSource | None = None, *, for_reload: bool = False
    ) -> ModelSnapshot:
        spec = revision.leading_to(source, spec) if source else spec
        collector, fetched = FindingCollector(spec.waive), None
        settings = self._settings(spec, collector)
        if spec.openai.is_from_hub:
            collector.conclude()  # nothing is downloaded for settings that are refused
            snapshot = HubModel.of(spec).snapshot
            fetched = hub.fetch(
                settings,
                self.guess_program(spec),
                lambda commit: reader.has_all_files(snapshot(commit), settings),
                for_reload=for_reload,
            )
        return revision.snapshot_of(spec, self._read(settings, collector, fetched))

    def review_copy(self, model: HuggingFaceModel) -> Iterable[Finding]:
        """Return the files that are about to be replaced. Short ones were refused when read."""
        return list(folder.listing(model.folder).overwritten()) if model.folder else ()

    def _settings(self, spec: Spec, collector: FindingCollector) -> ServerSettings:
        given = Options()
        with collector.catching():
            given = options.read(spec.openai.options_file)
        found = tuple(self.review_settings(spec, given))
        collector.add(each for each in found if each.severity != "error")
        with collector.catching():  # so that no waiver lets a secret into a command line
            if refused := errors(found):
                raise TrtdError(*refused)
        return ServerSettings(spec, given)

    def _read(
        self, settings: ServerSettings, collector: FindingCollector, fetched: hub.Fetched | None
    ) -> HuggingFaceModel:
        spec, keys = settings.spec, settings.spec.openai
        path: Path | None
        if keys.is_from_hub:
            path, commit, contents = _read_from_cache(settings, collector, fetched)
        else:
            path, commit = files.resolved(Path(keys.model)), ""
            contents = reader.read(path, settings, collector)
        return HuggingFaceModel(
            findings=collector.conclude(),
            folder=path,
            hub_name=keys.model if keys.is_from_hub else "",
            commit=commit,
            name=keys.model_name,
            shape=shape_of(spec),
            expert_parallel=keys.expert_parallel,
            options=settings.options,
            probe=self.probe_for(spec, settings.options),
            config=contents.config,
            files=contents.files,
            needs=needs_of(contents.config, contents.weight_bytes, settings),
        )


def shape_of(spec: Spec) -> Shape:
    keys = spec.openai
    return Shape(
        kind="vllm" if spec.server == "vllm" else "trtllm-serve",
        tp=keys.tensor_parallel,
        pp=keys.pipeline_parallel,
    )


def _read_from_cache(
    settings: ServerSettings, collector: FindingCollector, fetched: hub.Fetched | None
) -> tuple[Path | None, str, ModelFiles]:
    """Return the folder, if it is whole, with its commit. Only a daemon has `fetched` anything."""
    model = HubModel.of(settings.spec)
    commit = fetched.commit if fetched else model.known_commit()
    path = files.resolved(model.snapshot(commit))
    is_whole = not fetched.obstacle if fetched else commit and reader.has_all_files(path, settings)
    if is_whole:
        collector.add(fetched.warnings if fetched else ())
        return path, commit, reader.read(path, settings, collector)
    so_far = reader.read_so_far(path, settings, collector) if commit else ModelFiles()
    if fetched and fetched.obstacle:
        collector.conclude()
        raise fetched.obstacle
    collector.add([hub_findings.not_cached(model)])
    return None, commit, so_far
