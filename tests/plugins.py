"""Installs plug-ins for one test, as pip would leave them in a folder on the path."""

import os
import shutil
import sys
from pathlib import Path

from helpers import ROOT

EXAMPLE = ROOT / "examples/plugin/benchfleet_reference"


def install(name, client="", runner="", site="site", package=None, source=EXAMPLE):
    """Installs a copy of the engine in `source` under this name, with code added to the end of each side."""
    package = package or f"plugin_{name}"
    shutil.copytree(source, folder := Path(site, package).absolute(), ignore=shutil.ignore_patterns("__pycache__"))
    for side, code in ("client", client), ("runner", runner):
        with (folder / f"{side}.py").open("a") as file:
            file.write(f"\n{code}\n")
    (metadata := Path(site, f"{package}-1.0.dist-info")).mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    groups = (
        f"[benchfleet.engines]\n{name} = {package}.client:ENGINE\n[benchfleet.runners]\n{name} = {package}.runner\n"
    )
    (metadata / "entry_points.txt").write_text(groups)
    return str(folder.parent)


def install_standin(name, site="site"):
    return install(name, site=site, source=ROOT / "tests/standins" / name)


def use_site(monkeypatch):
    """Puts the folder `site` on the path of this process and its children."""
    (site := Path("site").absolute()).mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    for name in [name for name in sys.modules if name.startswith("plugin_")]:
        del sys.modules[name]
