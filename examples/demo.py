"""One payment is recorded, goes stale and is reversed. Usage: demo.py FOLDER

Every `$` line is a real command, run as its own process. Only the clock is pretend.
"""

import os
import shlex
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import bank
from auditable_sdk.testing import throwaway_ledger

HERE = Path(os.path.relpath(Path(__file__).parent))
PROGRAMS = {"python": [sys.executable], "auditable": [sys.executable, "-m", "auditable_sdk"]}


def chapter(title: str) -> None:
    print(f"\n== {title}", flush=True)


def shell(program: str, *arguments: str) -> None:
    print(f"$ {program} {shlex.join(arguments)}", flush=True)
    subprocess.run([*PROGRAMS[program], *arguments], check=True)
    print()


def balance() -> None:
    left = bank.remaining("ops")
    print(f"The bank says that ops has {'-' if left < 0 else ''}${abs(left):,}.", flush=True)


def main(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        if not (folder / "made-by-demo").exists():
            sys.exit(f"{folder} holds files that the demo did not make. Name a new folder.")
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "made-by-demo").touch()
    os.environ["BANK"] = str(folder.absolute() / "bank.db")
    payments = str(HERE / "payments.py")

    with throwaway_ledger(folder / "ledger", mode="sidecar") as ledger:
        chapter("Day 0: an agent pays a vendor, and exits")
        bank.transfer("grant", "ops", Decimal("5000.00"))
        shell("python", payments)
        balance()

        chapter("Day 1: a sweep finds that the payment stands")
        ledger.clock.advance("1d")
        shell("auditable", "sweep", payments)

        chapter("Day 6: finance cuts the budget from $5,000.00 to $1,200.00")
        ledger.clock.advance("5d")
        bank.transfer("cut", "ops", Decimal("-3800.00"))
        balance()
        shell("auditable", "sweep", payments)
        balance()

        chapter("The story, in SQL")
        shell("auditable", "sql", "select date(started_at) as day, kind, name, status, result from steps order by seq")
        shell("auditable", "sql", "select key, cost, status, verdict, reason from actions")
        shell(
            "auditable",
            "sql",
            "select a.name as step, b.name as rested_on, resource from dependencies as d\n"
            "    join steps as a using (step_id) join steps as b on b.step_id = d.depends_on order by a.seq",
        )

        chapter("The proof that nobody has edited it")
        shell("auditable", "verify")
    command = os.path.relpath(Path(sys.executable).with_name("auditable"))
    print(f"Look around: {command} --dir {folder / 'ledger'} show pay/4471")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else ".demo"))
