"""An option in `server_args` or the options file, and the words with which a server refuses one.

No message quotes a value, since it may be a secret.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from trtd._causes import Cause
from trtd._findings import Finding, Severity

Objection = tuple[str, str]  # the reason, which ends a message, and the remedy
CONTROLLED = "which trtd must control"
MORE_RANKS = "but trtd plans GPUs only for `tensor_parallel` times `pipeline_parallel` ranks"


@dataclass(frozen=True, kw_only=True)
class UserOption:
    """One option that the user has given."""

    name: str
    subject: str  # starts a message, as in "`server_args` has --port"
    where: str

    def finding(self, why: str, remedy: str, severity: Severity = "error") -> Finding:
        return Finding(
            cause=Cause.SPEC_INVALID,
            severity=severity,
            where=self.where,
            message=f"{self.subject}, {why}.",
            remedy=remedy,
        )


def replaced_by_keys(keys: Mapping[str, str]) -> dict[str, Objection]:
    """Return the objections to options that trtd sets, given the spec's key for each."""
    return {
        name: (CONTROLLED, f"Remove it, and use `{key}` in the spec.") for name, key in keys.items()
    }


def contradiction(key: str, value: int) -> Objection:
    return f"which contradicts `{key}` = {value}", f"Remove it, and set `{key}` in the spec."
