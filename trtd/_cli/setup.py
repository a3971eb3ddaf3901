"""Commands that set up a host or a deployment: files, install, init and keygen."""

import shlex
import sys
from pathlib import Path

import click

from trtd._cli import options, output
from trtd._findings import errors
from trtd._spec.locate import SPEC_FOLDER
from trtd._spec.schema import SERVER_NAMES

_bin_dir = click.option(
    "--bin-dir",
    type=click.Path(path_type=Path, file_okay=False, readable=False),
    metavar="DIR",
    help="The folder of trtd and trtctl. Default: that of this installation.",
)


def _names(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from trtd._api import packaged_files

    return [name for name in packaged_files.by_name() if name.startswith(start)]


@click.command()
@click.argument("name", required=False, shell_complete=_names)
@_bin_dir
@options.as_json
def files(name: str | None, bin_dir: Path | None, as_json: bool) -> None:
    """List the units, batch scripts, container files and examples that come with trtd.

    With a NAME, print that one. The unit and the batch script get the paths of the commands.
    """
    from trtd._api import packaged_files

    known = packaged_files.by_name()
    if name is None:
        rows = [(each, path.parent.name) for each, path in known.items()]
        if as_json:
            output.print_json({"files": [{"name": each, "folder": at} for each, at in rows]})
        else:
            output.print_lines(output.table(("NAME", "FOLDER"), rows))
        return
    path = known.get(Path(name).name)  # the manual writes slurm/serve.sbatch
    if path is None:
        raise click.UsageError(f"There is no file {name!r}. There are: {', '.join(known)}.")
    text = packaged_files.text(path, bin_dir)
    if as_json:
        output.print_json({"name": path.name, "folder": path.parent.name, "text": text})
    else:
        click.echo(text.encode(errors="surrogateescape"), nl=False)


@click.command()
@_bin_dir
@click.option("--force", is_flag=True, help="Replace files that were edited.")
@click.option(
    "--root",
    type=click.Path(path_type=Path, exists=True, file_okay=False, resolve_path=True),
    metavar="DIR",
    help="Install into an image at DIR, and tell no running systemd.",
)
@options.as_json
def install(bin_dir: Path | None, force: bool, root: Path | None, as_json: bool) -> None:
    """Install the unit trtd@.service, the user trtd and the folder /etc/trtd. It needs root.

    It also tells needrestart to leave the unit alone. Run it again after an upgrade. It starts and
    restarts nothing.
    """
    from trtd._api.install import install_unit

    written = install_unit(bin_dir, root, force=force)
    changed = [str(path) for path, is_new in written.items() if is_new]
    unchanged = [str(path) for path, is_new in written.items() if not is_new]
    if as_json:
        output.print_json({"changed": changed, "unchanged": unchanged, "findings": []})
        return
    for path, is_new in written.items():
        output.say(f"Wrote {path}." if is_new else f"{path} is up to date.")


@click.command()
@click.argument("repository", type=click.Path(readable=False))
@click.argument("spec", required=False)
@click.option("--hosts", metavar="LIST", help="Such as 'gpu[01-05]'. Default: this host.")
@click.option("--replicas", type=int, metavar="N", help="Serve N copies behind a load balancer.")
@click.option(
    "--server",
    type=click.Choice(SERVER_NAMES),
    help="Default: triton, or for a Hugging Face folder trtllm-serve, unless only vllm is on PATH.",
)
@click.option("--tensor-parallel", type=int, metavar="N", help="For a Hugging Face model.")
@click.option("--pipeline-parallel", type=int, metavar="N", help="For a Hugging Face model.")
@click.option(
    "--world-size",
    type=int,
    metavar="N",
    help="The number of ranks, for a model with neither engines nor a model.yaml.",
)
@click.option("--mpi-model", metavar="NAME", help="Which of several models every rank loads.")
@click.option(
    "--load-model",
    "load_models",
    metavar="NAME",
    multiple=True,
    help="Load only this model, and its steps. May be given several times.",
)
@click.option("--force", is_flag=True, help="Replace a spec that is there.")
@options.as_json
def init(
    repository: str,
    spec: str | None,
    force: bool,
    as_json: bool,
    **keys: object,
) -> None:
    """Write a commented spec for the model in REPOSITORY.

    That is a Triton model repository, a Hugging Face folder or, with --server, a name on the hub.
    SPEC is a path, or a NAME for /etc/trtd/NAME.toml. By default it is named after the repository,
    in the current folder. Exits 1 if `trtctl check --offline` would.
    """
    from trtd._api.init import BadValueError, new_spec

    try:
        given = {key: value for key, value in keys.items() if value not in (None, ())}
        made = new_spec(repository, spec, given, replace=force)
    except BadValueError as error:
        bad = error.findings[0]
        raise click.BadParameter(bad.message, param_hint=bad.where) from None
    if as_json:
        fields = {"kind": made.shape.kind, "world_size": made.shape.world_size}
        output.print_json({"spec": str(made.path), **fields, "findings": made.findings})
    else:
        output.print_lines([*made.description, *output.finding_lines(made.findings)])
        output.say(f"Wrote {made.path}, for the hosts {made.hosts}.")
        step = "Fix the errors, then" if errors(made.findings) else "Next, on one of them"
        output.say(f"{step}: trtctl check {shlex.quote(made.argument)}")
    sys.exit(1 if errors(made.findings) else 0)


@click.command()
@click.argument("path", type=click.Path(path_type=Path), default=SPEC_FOLDER / "cluster.key")
@click.option("--force", is_flag=True, help="Replace a key that is there.")
def keygen(path: Path, force: bool) -> None:
    """Write a new cluster key to PATH, by default /etc/trtd/cluster.key, with mode 0600.

    Every host of a deployment needs the same file. Run as root, it gives the file to the user
    trtd, if there is one.
    """
    from trtd._api.install import write_key

    path = write_key(path, replace=force)
    output.say(f"Wrote {path}. Copy it to every host, for the user that runs trtd, with mode 0600.")
