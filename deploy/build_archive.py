"""Builds the agent as one relocatable archive, for boards whose own Python is too old for it.

It holds Debian's interpreter, loader, libraries, pyzmq and msgpack, so it needs nothing of a board but its kernel.
Building needs mmdebstrap, readelf and pip, on any architecture; nothing foreign is run.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITE, PYTHON = "bookworm", "3.11"
LOADERS = {"armhf": "ld-linux-armhf.so.3", "arm64": "ld-linux-aarch64.so.1"}
DEBIAN = {"python3-zmq": "zmq", "python3-msgpack": "msgpack"}  # and what each is imported as
PURE_PYTHON = ["structlog", "tenacity", "nvidia-ml-py"]
OURS = ["agent/benchfleet_agent", "agent/benchfleet_runner", "protocol/benchfleet_protocol"]
UNUSED = shutil.ignore_patterns(
    "__pycache__",
    "test",
    "tests",
    "config-3*",
    "sitecustomize.py",
    "lib2to3",
    "pydoc_data",
    "_sqlite3*",
    "_curses*",
    "_dbm*",
    "nis.*",
)
MAX_BYTES = 40_000_000


def extract_debian(architecture: str, root: Path) -> None:
    packages = ",".join([f"python{PYTHON}", "libgcc-s1", *DEBIAN])
    options = ["--quiet", "--variant=extract", f"--architectures={architecture}", f"--include={packages}"]
    subprocess.run(["mmdebstrap", *options, SUITE, root], check=True)


def copy_libraries(root: Path, folder: Path, loader: str) -> None:
    """Copies every library that something in `folder` links to, however indirectly."""
    places = [*root.glob("lib/*-linux-*"), *root.glob("usr/lib/*-linux-*")]
    wanted = {loader, "libgcc_s.so.1"}  # glibc opens the second only when a thread exits
    seen: set[str] = set()
    for binary in [folder / "bin/python", *folder.rglob("*.so")]:
        wanted |= _needs(binary)
    while wanted - seen:
        seen.add(name := min(wanted - seen))
        source = next(place / name for place in places if (place / name).exists())
        shutil.copy(source, folder / "lib" / ("ld.so" if name == loader else name))
        wanted |= _needs(source)


def _needs(binary: Path) -> set[str]:
    return set(re.findall(r"\(NEEDED\).*\[(.+)\]", subprocess.check_output(["readelf", "-d", binary], text=True)))


def assemble(root: Path, folder: Path, architecture: str) -> None:
    """Fills the archive's `folder` from Debian's files in `root`, from PyPI and from this checkout."""
    app = folder / "app"
    shutil.copytree(root / f"usr/lib/python{PYTHON}", folder / f"lib/python{PYTHON}", ignore=UNUSED)
    (folder / "bin").mkdir()
    shutil.copy(root / f"usr/bin/python{PYTHON}", folder / "bin/python")
    for package in [
        *(root / "usr/lib/python3/dist-packages" / name for name in DEBIAN.values()),
        *(HERE.parent / path for path in OURS),
    ]:
        shutil.copytree(package, app / package.name, ignore=UNUSED)
    pip = [
        "--quiet",
        "--no-compile",
        "--only-binary=:all:",
        "--platform=any",
        f"--python-version={PYTHON}",
        f"--target={app}",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip, *PURE_PYTHON], check=True)
    (app / "__main__.py").write_text("from benchfleet_agent.cli import main\n\nmain()\n")
    copy_libraries(root, folder, LOADERS[architecture])
    shutil.copy(HERE / "benchfleet-agent", folder)

    (folder / "licences").mkdir()
    shutil.copy(HERE.parent / "LICENSE", folder / "licences/benchfleet")
    for notice in filter(Path.exists, root.glob("usr/share/doc/*/copyright")):
        shutil.copy(notice, folder / "licences" / notice.parent.name)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=LOADERS, help="armhf for AM57x, arm64 for Jetsons")
    parser.add_argument("--output", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    arguments = parser.parse_args()
    for tool in "mmdebstrap", "readelf":
        if not shutil.which(tool):
            sys.exit(f"{tool} is missing; on Debian or Ubuntu: apt install mmdebstrap binutils debian-archive-keyring")
    name = f"benchfleet-agent-{arguments.architecture}"
    archive = arguments.output / f"{name}.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)  # apt downloads as another user
        extract_debian(arguments.architecture, Path(scratch, "debian"))
        assemble(Path(scratch, "debian"), Path(scratch, name), arguments.architecture)
        arguments.output.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive, "w:gz", format=tarfile.GNU_FORMAT) as packed:  # which BusyBox reads
            packed.add(Path(scratch, name), name, filter=_owned_by_root)
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB")
    sys.exit(f"that is past the limit of {MAX_BYTES / 1e6:.0f} MB" if size > MAX_BYTES else 0)


if __name__ == "__main__":
    main()
