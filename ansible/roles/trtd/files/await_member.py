"""Usage: await_member.py NAME answers|serves SECONDS

This is `trtctl wait`, except that it gives up once waiting is of no use: trtd itself never does,
and a rollback should not take as long as the longest load. It then prints findings, and exits 1.
"""

import json
import subprocess
import sys
import time
from typing import Any

TRTCTL = "/usr/local/bin/trtctl"
CRASHES = 2
FAILED_LAUNCHES = 3
SECONDS_A_LOOK = {"answers": 0, "serves": 3}
PAUSE = 0.2


def wait(name: str, goal: str, seconds: float) -> list[dict[str, str]]:
    deadline, unit = time.monotonic() + seconds, f"trtd@{name}.service"
    restarts, first_failures = int(properties(unit)["NRestarts"]), None
    while True:
        status = look(name, SECONDS_A_LOOK[goal])
        if status.get("state") == "serving" or (goal == "answers" and status.get("host")):
            return []
        now, failures = properties(unit), status.get("failures", 0)
        if now["ActiveState"] in ("inactive", "failed") and not now["Job"]:
            return explained("Its daemon has ended.", status, unit)
        if int(now["NRestarts"]) >= restarts + CRASHES:
            return explained("Its daemon crashes again and again.", status, unit)
        # A streak outlives the daemons, so only one that still grows counts.
        if first_failures is None and status.get("head"):
            first_failures = failures
        if first_failures is not None and failures >= max(FAILED_LAUNCHES, first_failures + 1):
            return explained(f"{failures} launches in a row have failed.", status, unit)
        if time.monotonic() > deadline:
            return explained(f"Gave up after {seconds:g} s.", status, unit)
        time.sleep(PAUSE)


def look(name: str, seconds: int) -> dict[str, Any]:
    command = [TRTCTL, "wait", name, f"--timeout={seconds}", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    try:
        return json.loads(done.stdout)
    except ValueError:  # the version that is being tried may be broken in any way
        return {"summary": done.stderr.strip().rpartition("\n")[2]}


def properties(unit: str) -> dict[str, str]:
    command = ["systemctl", "show", "--property=ActiveState,NRestarts,Job", unit]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {"Job": "", **dict(line.split("=", 1) for line in lines)}


def explained(why: str, status: dict[str, Any], unit: str) -> list[dict[str, str]]:
    summary = status.get("summary") or ""
    own = {"message": f"{why} {summary}".strip(), "remedy": f"See `journalctl -u {unit}` there."}
    return [own, *(each for each in status.get("findings", []) if each["message"] not in summary)]


if __name__ == "__main__":
    findings = wait(sys.argv[1], sys.argv[2], float(sys.argv[3]))
    json.dump({"findings": findings}, sys.stdout)
    sys.exit(1 if findings else 0)
