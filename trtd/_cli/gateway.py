"""`trtctl gateway`."""

import re
from pathlib import Path

import click

from trtd._cli import options, output

_ENDPOINT = re.compile(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}):(\d{1,5})", re.ASCII)


def _endpoint(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    if not (match := _ENDPOINT.fullmatch(text)) or int(match[2]) >= 1 << 16:
        raise click.BadParameter("Give a host or an IPv4 address with a port, as in gpu01:8001.")
    return match[1], int(match[2])


@click.command()
@click.argument("spec", required=False)
@click.option(
    "--tokenizer",
    required=True,
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="The model's Hugging Face folder, with its tokenizer and chat template.",
)
@click.option(
    "--listen",
    default="127.0.0.1:9000",
    callback=_endpoint,
    metavar="ADDRESS:PORT",
    help="Default: 127.0.0.1:9000.",
)
@click.option(
    "--triton",
    callback=_endpoint,
    metavar="HOST:PORT",
    help="Triton's gRPC port or a load balancer's, in place of SPEC.",
)
@click.option(
    "--model-name",
    metavar="NAME",
    help="What clients call the model. Default: the deployment's name, or with --triton the "
    "folder's.",
)
@click.option(
    "--triton-model",
    metavar="NAME",
    help="The model to ask. Default: ensemble, tensorrt_llm_bls or tensorrt_llm.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1, (1 << 31) - 1),
    default=1024,
    metavar="N",
    help="For a chat that sets no limit. Default: 1024.",
)
@options.as_json
def gateway(
    spec: str | None,
    tokenizer: Path,
    listen: tuple[str, int],
    triton: tuple[str, int] | None,
    model_name: str | None,
    triton_model: str | None,
    max_tokens: int,
    as_json: bool,
) -> None:
    """Serve the OpenAI chat API for a Triton repository, until Ctrl-C.

    On any host of the deployment, it follows the head. Elsewhere, give --triton.
    """
    from trtd._api.gateway import serve

    if spec is not None and triton:
        raise click.UsageError("Give either SPEC or --triton.")

    def announce(url: str, name: str) -> None:
        if as_json:
            output.print_json({"url": url, "model_name": name}, on_one_line=True)
        else:
            output.say(f"Serving the model {name} at {url}")

    serve(
        spec,
        triton=triton,
        tokenizer=tokenizer,
        listen=listen,
        model_name=model_name,
        triton_model=triton_model,
        max_tokens=max_tokens,
        on_ready=announce,
    )
