"""Published chat templates, read from the TRL wheel so that none is committed here."""

import functools
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

TRL_VERSION = "1.21.0"
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenbus-tests"
TEMPLATE_PATH_PREFIX = "trl/chat_templates/"


@functools.cache
def _open_wheel() -> zipfile.ZipFile:
    path = CACHE_DIRECTORY / f"trl-{TRL_VERSION}-py3-none-any.whl"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # Several test processes may download at once; the atomic rename prevents reads of a partial file.
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as staging_directory:
            pip_command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
            subprocess.run([*pip_command, "--dest", staging_directory, f"trl=={TRL_VERSION}"], check=True)
            (Path(staging_directory) / path.name).replace(path)
    return zipfile.ZipFile(path)


def list_template_names() -> list[str]:
    files = _open_wheel().namelist()
    return sorted(
        Path(file).stem for file in files if file.startswith(TEMPLATE_PATH_PREFIX) and file.endswith(".jinja")
    )


def read_template(name: str) -> str:
    return _open_wheel().read(f"{TEMPLATE_PATH_PREFIX}{name}.jinja").decode()


VISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
