"""Run a command with the stand-in as its GPU: python -m tests.standin COMMAND..."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.standin import build
from tests.standin.settings import environment

SUMMARY_SECTIONS = ("kernel_launches", "module_loads", "graphs", "missing")


def run_with_summary(command: list[str], variables: dict[str, str], summary: Path) -> int:
    """Each process appends its events to one file as they happen, so a crash loses none."""
    counts = defaultdict[str, Counter[str]](Counter, {key: Counter() for key in SUMMARY_SECTIONS})
    with summary.open("w") as output, tempfile.NamedTemporaryFile("r") as events:
        child = subprocess.Popen(command, env=variables | {"_STANDIN_EVENTS": events.name})
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        status = child.wait()
        for line in events:
            section, name = line.rstrip("\n").split(" ", 1)
            counts[section][name] += 1
        ranked = {section: dict(names.most_common()) for section, names in counts.items()}
        print(json.dumps(ranked, indent=2), file=output)
    return status if status >= 0 else 128 - status


def main(command: list[str]) -> int:
    if not command or command[0] in ("-h", "--help"):
        print("usage: python -m tests.standin COMMAND...", file=sys.stderr)
        return 0 if command else 2
    if not shutil.which(command[0]):
        print(f"standin: {command[0]}: command not found", file=sys.stderr)
        return 127
    try:
        variables = environment(build.built())
        if summary := variables.pop("STANDIN_SUMMARY", ""):
            return run_with_summary(command, variables, Path(summary))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it; the command should not
        os.execvpe(command[0], command, variables)
    except (build.BuildError, OSError) as error:
        print(f"standin: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
