"""The package as `pip install` delivers it."""

import json
import os
import shutil
import subprocess
import sys
import zlib

from tests.support.environment import REPOSITORY_ROOT, skip_or_fail


def install_read_only(uv, package, site_directory):
    shutil.rmtree(site_directory, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--link-mode=copy", "--target", site_directory]
    subprocess.run([uv, "pip", "install", *options, package], check=True)
    for path in list(site_directory.glob("voxkin/**/*.py")):
        # A file with this name blocks caches as a read-only directory would, even for root.
        (path.parent / "__pycache__").touch()
        # Numba validates its cache by the source's path and modification time. With a time that depends only
        # on the content, a second install of the same source reuses the first one's compiled kernels.
        timestamp = zlib.crc32(path.read_bytes()) % 2**30
        os.utime(path, (timestamp, timestamp))


def test_demo_read_only_install_from_wheel_and_git_url_gives_expected_decisions(tmp_path):
    uv = shutil.which("uv")
    if not uv or not (REPOSITORY_ROOT / ".git").exists():
        skip_or_fail("needs uv, and a git checkout")
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, REPOSITORY_ROOT], check=True)
    [wheel_path] = tmp_path.glob("*.whl")
    site_directory = tmp_path / "site"
    environment = {
        **os.environ,
        "PYTHONPATH": str(site_directory),
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    for package in (wheel_path, f"git+{REPOSITORY_ROOT.as_uri()}"):
        install_read_only(uv, package, site_directory)
        assert run_python("-c", "import voxkin; print(voxkin.__file__)").startswith(str(site_directory))
        attempts = json.loads(run_python(site_directory / "bin" / "voxkin", "demo", "--json"))["attempts"]
        assert [attempt["verdict"]["decision"] for attempt in attempts] == ["accept", "reject", "reject"], (
            package
        )
