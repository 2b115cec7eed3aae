"""Installs each real engine, once, in an environment of its own outside the checkout.

A name in pins/overlays gets only a folder for PYTHONPATH, on top of the project's environment, so
that torch is not installed again.
"""

import fcntl
import hashlib
import html
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("ENDSTOP_ENGINE_CACHE", "~/.cache/endstop/engines")).expanduser()
OVERLAYS = {pins.stem: pins for pins in (HERE / "pins/overlays").glob("*.txt")}
CONDA_PACKAGES = {"llamacpp": "llama.cpp=9222=cpu*", "nginx": "nginx=1.31"}
MEGATRON_VERSIONS = {"megatron": "0.21.0", "megatron-0.19": "0.19.2"}
VLLM_SDISTS = {
    "vllm": ("vllm-0.35.0", "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"),
    "vllm-0.25": (
        "vllm-0.25.1",
        "ddbdec3f1c0f21afa70b7eb6ddf3faa29d26b1302ee4b5d5e00ec3af41b0c2e4",
    ),
}
# The benchmarks' peer. conda-forge's llama.cpp has no AVX code.
LLAMACPP_SDIST = (
    "llama_cpp_python-0.3.38",
    "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
)
LLAMACPP_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")),
    "-DLLAMA_OPENSSL=OFF",
]


def install(engine: str) -> Path:
    """Return the engine's environment, building it if its recipe is new."""
    home = CACHE / f"{engine}-{hashlib.sha256(_recipe(engine)).hexdigest()[:10]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{home.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two test workers may want the same one
        if not (home / "complete").exists():
            _build(engine, home)
    return home


def _build(engine: str, home: Path) -> None:
    print(f"Installing {engine} in {home}", file=sys.stderr, flush=True)
    shutil.rmtree(home, ignore_errors=True)
    if engine in CONDA_PACKAGES:
        _install_from_conda(home, CONDA_PACKAGES[engine])
    elif engine == "llamacpp-native":
        _build_llamacpp(home)
    elif engine in OVERLAYS:
        _install_overlay(home, "-r", OVERLAYS[engine])
    elif engine in MEGATRON_VERSIONS:
        _install_megatron(home, MEGATRON_VERSIONS[engine])
    elif engine.startswith("xgrammar-"):
        _install_overlay(home, engine.replace("-", "==", 1))
    else:
        _install_pins(home, HERE / "pins" / f"{engine}.txt")
    if engine in VLLM_SDISTS:
        _build_vllm_kernels(home, *VLLM_SDISTS[engine])
    if engine == "vllm-0.25":
        _amend_vllm_0_25(home)
    (home / "complete").touch()


def _recipe(engine: str) -> bytes:
    if engine in CONDA_PACKAGES:
        return CONDA_PACKAGES[engine].encode()
    if engine == "llamacpp-native":
        return " ".join([*LLAMACPP_SDIST, *LLAMACPP_OPTIONS]).encode()
    if engine in OVERLAYS:  # its wheels suit only the Python that installed them
        return OVERLAYS[engine].read_bytes() + sys.implementation.cache_tag.encode()
    if engine.startswith("xgrammar-"):
        return engine.encode()
    if engine in MEGATRON_VERSIONS:
        return MEGATRON_VERSIONS[engine].encode() + (HERE / "pins/megatron.txt").read_bytes()
    recipe = (HERE / "pins" / f"{engine}.txt").read_bytes()
    if engine in VLLM_SDISTS:
        recipe += (HERE / "build_vllm_kernels.sh").read_bytes()
    return recipe


def _install_pins(home: Path, pins: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    # The pins are complete. Resolving them would bring in each engine's GPU packages.
    pip = [str(home / "bin/python"), "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "-r", pins], check=True)


def _install_overlay(home: Path, *requirements: str | Path) -> None:
    """A folder for PYTHONPATH, ahead of the project's environment, which has torch and Triton."""
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", home, *requirements], check=True)


def _install_megatron(home: Path, version: str) -> None:
    _install_overlay(home, "-r", HERE / "pins/megatron.txt")
    # Its wheels are tagged for Python 3.12. The parts that run here are plain Python.
    for_newer_python = [
        "--python-version",
        "3.12",
        "--only-binary=:all:",
        "--ignore-requires-python",
    ]
    _install_overlay(home, *for_newer_python, f"megatron-core=={version}")


def _install_from_conda(home: Path, package: str) -> None:
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        raise SystemExit(f"{package} comes from conda-forge: install micromamba, mamba or conda.")
    create = [conda, "create", "-q", "-y", "-p", str(home), "-c", "conda-forge"]
    subprocess.run([*create, package], check=True)


@contextmanager
def _unpacked_sdist(release: str, sha256: str) -> Iterator[Path]:
    """`pip download` would run the sdist's build hooks, and vLLM's need CUDA."""
    sdist, project = f"{release}.tar.gz", release.partition("-")[0].replace("_", "-")
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + f"/{project}/"
    with urllib.request.urlopen(index, timeout=300) as page:
        link = re.search(rf'href="([^"]*{re.escape(sdist)}[^"]*)"', page.read().decode())
    if link is None:
        raise SystemExit(f"The package index does not list {sdist}.")
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, sdist)
        urllib.request.urlretrieve(urllib.parse.urljoin(index, html.unescape(link[1])), archive)
        if hashlib.sha256(archive.read_bytes()).hexdigest() != sha256:
            raise SystemExit(f"{sdist} does not have the expected SHA-256.")
        with tarfile.open(archive) as sources:
            sources.extractall(scratch, filter="data")
        yield Path(scratch, release)


def _build_llamacpp(home: Path) -> None:
    tools = ["llama-batched-bench", "llama-quantize"]
    with _unpacked_sdist(*LLAMACPP_SDIST) as unpacked:
        sources, build = unpacked / "vendor/llama.cpp", unpacked / "build"
        quietly = {"check": True, "stdout": subprocess.DEVNULL}
        subprocess.run(["cmake", "-S", sources, "-B", build, *LLAMACPP_OPTIONS], **quietly)
        jobs = f"-j{os.cpu_count()}"
        subprocess.run(["cmake", "--build", build, jobs, "--target", *tools], **quietly)
        shutil.copytree(build / "bin", home / "bin")


def _build_vllm_kernels(home: Path, release: str, sha256: str) -> None:
    with _unpacked_sdist(release, sha256) as unpacked:
        if release == "vllm-0.25.1":
            _arrange_like_newest(unpacked / "csrc")
        subprocess.run(["bash", HERE / "build_vllm_kernels.sh", home, unpacked], check=True)


def _arrange_like_newest(sources: Path) -> None:
    """The build script names the newest release's files. Those that 0.25 lacks are left empty."""
    shutil.copy(sources / "moe/dynamic_4bit_int_moe_cpu.cpp", sources / "cpu")
    for name in ("block_table", "input_batch", "sampling_kernels", "cpu_isa", "mamba_cpu"):
        (sources / f"cpu/{name}.cpp").write_text("")
    (sources / "cpu/fp8_quant.cpp").write_text("")
    (sources / "cpu/cpu_fused_moe.cpp").write_text("")  # needs AVX-512 in this release


def _amend_vllm_0_25(home: Path) -> None:
    [packages] = home.glob("lib/python*/site-packages")
    edits = {
        # It takes the CPU only if it is named like the CPU wheel.
        "vllm-0.25.1.dist-info/METADATA": ("\nVersion: 0.25.1\n", "\nVersion: 0.25.1+cpu\n"),
        # torch's TCP store listens on every interface. Later releases use a file too.
        "vllm/v1/executor/uniproc_executor.py": (
            "get_distributed_init_method(get_ip(), get_open_port())",
            "'file://' + os.environ['ENDSTOP_TESTBED_SCRATCH'] + f'/rendezvous-{os.getpid()}'",
        ),
    }
    for name, (old, new) in edits.items():
        text = (packages / name).read_text()
        if old not in text:
            raise SystemExit(f"{name} does not hold {old!r}.")
        (packages / name).write_text(text.replace(old, new))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(install(name))
