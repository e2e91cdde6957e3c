"""Installing into a new environment outside the checkout.

Downloading torch again would take minutes. So that environment is given links to the packages that fastload
declares, and to theirs, and to no others.
"""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution

import pytest
from generated_coco import CocoSource
from packaging.requirements import Requirement
from snippets import ROOT, get_snippet, run_shell, write_program

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def link_dependencies(name, extras, directory, visited):
    for requirement in map(Requirement, distribution(name).requires or ()):
        marker, requirement_key = requirement.marker, (requirement.name, frozenset(requirement.extras))
        if requirement_key not in visited and (
            not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        ):
            visited.add(requirement_key)
            package = distribution(requirement.name)
            for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (directory / top_level_name).exists():
                    (directory / top_level_name).symlink_to(package.locate_file(top_level_name))
            link_dependencies(requirement.name, requirement.extras, directory, visited)


@pytest.fixture
def clone(request, tmp_path, monkeypatch):
    """A repository of the working tree, where `python3 -m venv .venv` makes such an environment."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    listing = [
        "git",
        "ls-files",
        "-co",
        "--exclude-standard",
        "fastload",
        "tools",
        "*.toml",
        "*.md",
        "LICENSE",
    ]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit --no-gpg-sign -qm tree"
    run_shell(f"git init -q && git add . && {commit}", tmp_path / "clone")
    (links := tmp_path / "links").mkdir()
    link_dependencies("fastload", getattr(request, "param", ("full",)), links, set())
    site = f".venv/lib/python3.{sys.version_info.minor}/site-packages"
    program = f'"{sys.executable}" "$@" && echo "{links}" > {site}/dependencies.pth'
    write_program(tmp_path / "clone/.programs/python3", program)
    return tmp_path / "clone"


def assert_builds_without_the_clone(clone):
    shutil.rmtree(clone / "fastload")
    CocoSource(clone.parent / "data", count=3)
    output = run_shell(f'"{clone}/.venv/bin/fastload" build-cache data -o train.cache', clone.parent)
    assert "3 images, 8 instances" in output
    assert list(clone.glob(".venv/lib/*/site-packages/fastload/py.typed"))


def test_the_readmes_first_command(clone):
    assert "fastload trained at" in run_shell(get_snippet("README.md", "fastload demo"), clone)
    assert_builds_without_the_clone(clone)


def test_from_a_git_url(clone):
    code = "python3 -m venv .venv\n" + get_snippet("docs/installing.md", "git+")
    run_shell(code, clone, REPOSITORY_URL=clone.as_uri())
    assert_builds_without_the_clone(clone)


def test_from_a_wheel(clone):
    run_shell("python3 -m venv .venv\n" + get_snippet("docs/installing.md", "pip wheel"), clone)
    (wheel,) = (clone / "dist").iterdir()
    sources = {str(path.relative_to(clone)) for path in clone.glob("fastload/**/*.*")}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == sources
    assert_builds_without_the_clone(clone)


@pytest.mark.parametrize("clone", [()], indirect=True)
def test_an_existing_environment_keeps_its_packages(clone):
    """The index offers newer releases, and the newest matplotlib needs a newer NumPy than is installed."""
    run_shell("python3 -m venv .venv", clone)
    (index := clone / "index").mkdir()
    write_empty_wheel(index, "opencv_contrib_python", "4.8.0")
    run_shell(".venv/bin/pip install index/*.whl", clone)
    for name in ("numpy", "torch", "torchvision", "opencv_python_headless"):
        write_empty_wheel(index, name, "99.0")
    write_empty_wheel(index, "matplotlib", "99.0", "numpy>=99")
    write_empty_wheel(index, "matplotlib", "98.0", "numpy")
    variables = {"PATH": f"{clone}/.venv/bin:{os.environ['PATH']}", "PIP_FIND_LINKS": str(index)}

    def list_packages():
        return set(run_shell("pip list --format=freeze", clone, **variables).split())

    before = list_packages()
    run_shell(get_snippet("docs/installing.md", "pip install .\n"), clone, **variables)
    assert list_packages() ^ before == {f"fastload=={distribution('fastload').version}"}
    before = list_packages()
    CocoSource(clone.parent / "source", count=3)
    message = run_shell("fastload inspect ../source --preview sheet.png", clone, False, **variables)
    command = get_snippet("docs/installing.md", "installed.txt")
    assert command.strip() in message
    run_shell(command, clone, PIP_NO_INDEX="1", **variables)
    assert list_packages() ^ before == {"matplotlib==98.0"}
    assert_builds_without_the_clone(clone)


def test_the_dali_extra(clone):
    pytest.importorskip("nvidia.dali")
    write_program(clone / ".venv/bin/pip", f'exec "{sys.executable}" -m pip "$@" --dry-run')
    assert "nvidia-dali-cuda130" in run_shell(get_snippet("docs/gpu.md", "dali-cuda13"), clone)


def write_empty_wheel(directory, name, version, *requirements):
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        prefix = f"{name}-{version}.dist-info"
        wheel.writestr(f"{prefix}/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{prefix}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{prefix}/RECORD", "")
    return path


def write_pillow_wheel(directory, name, version):
    """Write a fake Pillow wheel. `tools/stack.sh simd` runs the script on the real packages."""
    with zipfile.ZipFile(write_empty_wheel(directory, name, version), "a") as wheel:
        wheel.writestr("PIL/__init__.py", f"__version__ = {version!r}")
        wheel.writestr("PIL/features.py", "check = lambda feature: feature != 'webp'")
        wheel.writestr(f"PIL/only_in_{name}.py", "")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Pillow-SIMD is for x86-64")
def test_pillow_simd_replaces_pillow_only_once_it_is_built(tmp_path):
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    index, code = (
        {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)},
        get_snippet("docs/installing.md", "simd.sh"),
    )

    def list_installed_variants():
        return [path.stem for path in tmp_path.glob(".venv/lib/*/site-packages/PIL/only_in_*")]

    write_pillow_wheel(tmp_path, "pillow", "99.0")
    run_shell("python -m venv .venv && .venv/bin/pip install pillow", tmp_path, **index)
    assert "Pillow is unchanged" in run_shell(code, tmp_path, succeeds=False, **index)
    assert list_installed_variants() == ["only_in_pillow"]
    write_pillow_wheel(tmp_path, "pillow_simd", "12.0.post0")
    assert "cannot read WebP." in run_shell(code, tmp_path, **index)
    assert list_installed_variants() == ["only_in_pillow_simd"]
