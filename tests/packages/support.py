from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SHIPPED = sorted(
    str(path.relative_to(CHECKOUT))
    for folder in ("units", "slurm", "examples", "containers")
    for path in (CHECKOUT / folder).rglob("[!.]*")
    if path.is_file()
)
