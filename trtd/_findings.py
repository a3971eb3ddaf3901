"""The one shape for refusals, warnings and explanations."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from trtd._causes import Cause
from trtd._words import sentences

Severity = Literal["error", "warning", "note"]
_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """Something that trtd has to tell an operator: what, where, and what to do about it."""

    cause: Cause
    severity: Severity = "error"
    where: str = ""  # a file with its line, or hosts
    message: str
    remedy: str

    def as_warning(self) -> "Finding":
        return msgspec.structs.replace(self, severity="warning")

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


class TrtdError(Exception):
    """An error that an operator can fix. It is shown as findings, never as a traceback."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(sentences(*findings))
        self.findings = findings


class ConditionError(TrtdError):
    """A state of this host that may pass, such as a late mount. A daemon waits it out."""


def refusal(cause: Cause, message: str, remedy: str, where: str = "") -> TrtdError:
    return TrtdError(Finding(cause=cause, where=where, message=message, remedy=remedy))


def errors(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.severity == "error")


def by_importance(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings without repeats: errors first, then warnings, then notes."""
    unique = dict.fromkeys(findings)
    return tuple(sorted(unique, key=lambda finding: _SEVERITIES.index(finding.severity)))
