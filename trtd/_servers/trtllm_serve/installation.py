"""Finds trtllm-serve, its launcher and its Python, and runs none of them. All here may block."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping

from trtd._causes import Cause
from trtd._findings import ConditionError, Finding
from trtd._host import programs, software
from trtd._planning.inventory import Versions
from trtd._servers.huggingface.model import HuggingFaceModel
from trtd._servers.huggingface.options import Options
from trtd._servers.interface import Installation
from trtd._servers.tensorrt_llm import known_options
from trtd._servers.trtllm_serve import release
from trtd._servers.trtllm_serve.release import Features
from trtd._spec.schema import Spec
from trtd._words import quoted

USUAL_PROGRAM = "trtllm-serve"


def find_program(spec: Spec) -> str:
    return programs.locate(spec, "trtllm_serve", spec.openai.program or USUAL_PROGRAM)


def own_path(spec: Spec) -> dict[str, str]:
    """Return a PATH that starts at the server's Python, if another python3 would come first.

    The launcher computes in the first python3 on PATH, whichever environment it is a part of.
    """
    path = programs.environment(spec)["PATH"]
    with contextlib.suppress(ConditionError):
        folder = os.path.dirname(os.path.realpath(find_program(spec)))
        own = shutil.which("python3", path=folder)
        if own and own != shutil.which("python3", path=path):
            return {"PATH": f"{folder}:{path}"}
    return {}


def installed_release(spec: Spec) -> Features:
    _, package = _python_and_package({**programs.environment(spec), **own_path(spec)})
    return release.read(package.folder) if package else Features()


def review(spec: Spec, model: HuggingFaceModel | None, env: Mapping[str, str]) -> Installation:
    env = {**env, **own_path(spec)}
    python, package = _python_and_package(env)
    findings = list(_review_launcher(spec, env))
    if model and package and not release.read(package.folder).takes_name:
        findings += _review_name(spec, model, package.version)
    if model and package and model.options.values:
        findings += _review_options(model.options, package)
    return Installation(
        findings=tuple(findings),
        versions=Versions(tensorrt_llm=package.version if package else ""),
        python=software.python_in_words(python),
    )


def _python_and_package(env: Mapping[str, str]) -> tuple[str | None, software.Package | None]:
    python = software.server_python(env)
    return python, software.installed(python, "tensorrt_llm", env) if python else None


def _review_launcher(spec: Spec, env: Mapping[str, str]) -> Iterator[Finding]:
    if not shutil.which(spec.llmapi_launcher, path=env["PATH"]):
        try:
            programs.locate(spec, "llmapi_launcher", spec.llmapi_launcher)
        except ConditionError as error:
            yield from error.findings


def _review_options(options: Options, package: software.Package) -> Iterator[Finding]:
    own = known_options.names_in(package.folder / release.COMMAND_FILE) - {"backend"}
    passed_on = {key: value for key, value in options.values.items() if key not in own}
    return known_options.review(passed_on, options.where, package.folder, package.version)


def _review_name(spec: Spec, model: HuggingFaceModel, version: str) -> Iterator[Finding]:
    if model.folder and model.folder.name != model.name:
        yield Finding(
            cause=Cause.MODEL_NAME_NOT_LISTED,
            severity="note",
            where=spec.openai.where("model_name") or spec.openai.where("model"),
            message=f"tensorrt_llm {version} cannot be given a model's name, so /v1/models lists "
            f"{quoted(model.folder.name)}. It answers requests for {quoted(model.name)} too.",
            remedy="If a client needs the name in that list, upgrade TensorRT-LLM, or serve a "
            "folder of that name.",
        )
