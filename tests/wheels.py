"""A package index in a folder, for uv."""

import zipfile
from pathlib import Path

import numpy

from helpers import ROOT


class Index:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir()
        self.variables = {"UV_DEFAULT_INDEX": self.folder.as_uri(), "UV_NO_CONFIG": "1"}

    def add(self, name, version, files=(), requires=(), tag="py3-none-any"):
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {
            f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{stem}.dist-info/RECORD": "",
            **dict(files),
        }
        (folder := self.folder / name).mkdir(exist_ok=True)
        with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
        self.relist(name)

    def relist(self, name):
        folder = self.folder / name
        links = (f'<a href="{path.name}">{path.name}</a>' for path in folder.iterdir() if path.suffix != ".html")
        (folder / "index.html").write_text("".join(links))

    def add_engine(self, version, code="", **options):
        """Adds a release of the stand-in engine `versioned`. It borrows this Python's numpy."""
        if not (borrowed := self.folder / "borrowed").exists():
            borrowed.mkdir()
            for path in Path(numpy.__file__).parent.parent.glob("numpy*"):
                if path.suffix != ".dist-info":
                    (borrowed / path.name).symlink_to(path)
        runner = (ROOT / "tests/standins/versioned/runner.py").read_text()
        files = {
            "versioned_runner.py": f"{runner}\nVERSION = {version}\n{code}\n",
            "borrowed.pth": f"{borrowed}\n",
            f"versioned-{version}.0.dist-info/entry_points.txt": "[benchfleet.runners]\nversioned = versioned_runner\n",
        }
        self.add("versioned", f"{version}.0", files, **options)
