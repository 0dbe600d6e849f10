"""Runs a command that may fail or hang."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence


class Failure(Exception):
    """One measurement failed, and the others can go on. `output` is what its command had printed by then."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


def output_of(command: Sequence[str], seconds: float | None = None) -> str:
    """The command's standard output. After `seconds`, it is killed with its children."""
    # Files, since a child that outlived the command would hold a pipe open.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        try:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, start_new_session=True)
        except OSError as error:
            raise Failure(str(error)) from error
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        output, errors = stdout.read(), stderr.read()
    if status == 0:
        return output
    sys.stderr.write(errors)
    raise Failure(f"stopped after {seconds:.0f} s" if status is None else _reason(status, errors), output)


def _reason(status: int, errors: str) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    messages = [line.strip() for line in errors.splitlines() if "error" in line.lower()]
    return messages[-1][:160] if messages else f"exit status {status}"
