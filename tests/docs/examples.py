"""Compiles the specs of examples/, and tries each code block of the manual.

- A block with no language that has a `layer` is compiled as a spec.
- A `c` block is compiled, within snippet.c.in unless it has an #include.
- A first line `# NAME.f8` or `/* NAME.c */` saves the block for the page's later commands.
- An `sh` block runs on the CPU, in a folder that stock.sh fills. `bench` and `train` take one step. Lines that fetch
  packages or build the project are left out.
- python/tests/test_manual.py takes the `python` blocks, and the commands that need Python.
- After `<!-- example: skip, REASON -->` a block is not run, but the options of its `fuse8` commands must exist.
- After `<!-- example: around TEXT -->` it takes the place of the line `...` in TEXT, which can wrap a fragment or make
  files with bin/sample.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?:<!-- example: (?P<marker>skip|around)\b(?P<note>(?:(?!-->).)*)-->\s*?\n)?"
    r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
# They fetch packages, build or measure at full size. python/tests/test_manual.py runs the manual's Python.
OTHER_PROGRAMS = re.compile(r"(\w+=\S* +)*(pip|python|hf|(scripts|bench|\.ci)/(?!simulate)\S+)(\s|$)")
# They need the Python package, and the same test checks them.
PYTHON_COMMANDS = re.compile(r"\bfuse8 (chat|serve|eval|tokenize|fetch)\b|\bfuse8 .*( --text| --chat|HuggingFaceTB/)")


@dataclass
class Block:
    place: str
    language: str
    text: str
    skipped: bool
    around: str


def framed(text: str, frame: str) -> str:
    """The frame, with the text in place of its line `...`."""
    return re.sub(r"(?m)^ *\.\.\.$", lambda _: text, frame) if frame else text


def read_blocks(page: Path) -> Iterator[Block]:
    text = page.read_text(encoding="utf-8")
    for found in BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("text"))
        around = found["note"] if found["marker"] == "around" else ""
        yield Block(f"{page}:{line}", found["language"], found["text"], found["marker"] == "skip", around)


def commands_of(block: Block) -> list[str]:
    lines = (line.strip() for line in block.text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


@dataclass
class Checker:
    environment: dict[str, str]
    has_simulator: bool
    has_nvrtc: bool = False
    passed: int = 0
    not_run: int = 0
    failures: list[str] = field(default_factory=list)

    def shell(self, script: str, folder: Path) -> subprocess.CompletedProcess[str]:
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.run(
            command, cwd=folder, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )

    def expect(self, place: str, script: str, folder: Path, count: int = 1) -> None:
        outcome = self.shell(script, folder)
        if outcome.returncode:
            self.failures.append(f"{place}: this example fails:\n{outcome.stderr}")
        else:
            self.passed += count

    def check_spec(self, block: Block, folder: Path) -> None:
        named = re.match(r"# ([\w-]+\.f8)\b", block.text)
        name = named[1] if named else "example.f8"
        (folder / name).write_text(framed(block.text, block.around), encoding="utf-8")
        self.expect(block.place, f"fuse8 explain {name}", folder)

    def check_c(self, block: Block, folder: Path) -> None:
        source = framed(block.text, block.around)
        if "#include" not in source:
            source = framed(source, (HERE / "snippet.c.in").read_text())
        named = re.match(r"/\* ([\w-]+\.c) \*/", block.text)
        name = named[1] if named else "snippet.c"
        (folder / name).write_text(source, encoding="utf-8")
        flags = '-std=c11 -Wall -Wno-unused -Werror -fsyntax-only -I"$FUSE8_API" $(pkg-config --cflags ompi-c)'
        self.expect(block.place, f"cc {flags} {name}", folder)

    def check_options(self, place: str, command: str, folder: Path) -> None:
        """A command that is not run must still name options that exist."""
        found = re.search(r"(?<!-m )\bfuse8 ([a-z]+)([^#|;&]*)", command)
        if PYTHON_COMMANDS.search(command):
            return
        usage = self.shell(f"fuse8 {found[1]} --help", folder).stdout.split() if found else []
        for option in re.findall(r"(?<= )--[\w-]+", found[2]) if found else []:
            if option not in usage:
                self.failures.append(f"{place}: no such option as {option} in: {command}")

    def can_run(self, command: str) -> bool:
        if "scripts/simulate" in command:
            return self.has_simulator
        if OTHER_PROGRAMS.match(command) or PYTHON_COMMANDS.search(command):
            return False
        return self.has_nvrtc or "--target sm_" not in command

    def check_commands(self, block: Block, folder: Path) -> None:
        runnable = []
        for command in commands_of(block):
            if block.skipped or not self.can_run(command):
                self.check_options(block.place, command, folder)
                self.not_run += 1
            else:
                runnable.append(command)
        if runnable:
            self.expect(block.place, "set -x\n" + framed("\n".join(runnable), block.around), folder, len(runnable))

    def check_block(self, block: Block, folder: Path) -> None:
        is_spec = block.language in ("", "f8") and re.search(r"(?m)^layer ", block.text + block.around)
        if block.language in ("sh", "bash"):
            self.check_commands(block, folder)
        elif block.skipped:
            self.not_run += 1
        elif block.language == "c":
            self.check_c(block, folder)
        elif is_spec:
            self.check_spec(block, folder)


def make_stock(checker: Checker, build: Path, stock: Path) -> None:
    shutil.copytree(ROOT / "examples", stock / "examples")
    shutil.copy(ROOT / "README.md", stock)
    (stock / "docs").symlink_to(ROOT / "docs")
    (stock / "scripts").symlink_to(ROOT / "scripts")
    (stock / "build").mkdir()
    (stock / "build" / "fuse8").symlink_to(HERE / "bin" / "fuse8")
    (stock / "build" / "cmake_install.cmake").symlink_to(build / "cmake_install.cmake")
    checker.expect("tests/docs/stock.sh", (HERE / "stock.sh").read_text(), stock, 0)


def main(build: Path, pages: list[Path]) -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        checker = Checker(
            os.environ
            | {
                "PATH": f"{HERE / 'bin'}:{os.environ['PATH']}",
                "REAL_FUSE8": str(build.resolve() / "fuse8"),
                "FUSE8_API": str(ROOT / "api"),
                "NARROW_HIDDEN": "128",
                "CUDA_VISIBLE_DEVICES": "",
                "OMP_WAIT_POLICY": "passive",
                "HF_HUB_OFFLINE": "1",
                "TMPDIR": name,
                "HOME": name,
                "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
                "BUILD_DIR": str(build.resolve()),
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                "OMPI_MCA_rmaps_base_oversubscribe": "1",
            },
            has_simulator=(build / "simulator" / "libcuda.so.1").exists(),
        )
        checker.has_nvrtc = bool(re.search(r"(?m)^ *NVRTC: \d", checker.shell("fuse8 info", scratch).stdout))
        for spec in sorted((ROOT / "examples").glob("*.f8")):
            checker.expect(
                str(spec), f"fuse8 explain {spec.name} && fuse8 explain {spec.name} --mode train", spec.parent
            )
        make_stock(checker, build.resolve(), scratch / "stock")
        for page in pages:
            folder = shutil.copytree(scratch / "stock", scratch / "page", symlinks=True)
            for block in read_blocks(page):
                checker.check_block(block, folder)
            shutil.rmtree(folder)
    for failure in checker.failures:
        print(failure, file=sys.stderr)
    print(f"The manual's examples: {checker.passed} passed, {len(checker.failures)} failed, {checker.not_run} not run.")
    return bool(checker.failures)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])] or PAGES))
