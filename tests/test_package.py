import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, xgrammar=None, numba=None)\n"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_and_help_load_neither_torch_nor_transformers():
    done = python(
        "import atexit, sys\n"
        "atexit.register(lambda: print(sorted({'torch', 'transformers'} & set(sys.modules))))\n"
        "from endstop.cli import main; sys.argv[1:] = ['generate', '--help']; main()"
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "[]")


def test_without_torch_the_contract_works_and_the_engine_names_its_extra(tiny_folder):
    done = python(
        f"{WITHOUT_TORCH}from endstop import *\n"
        f"checkpoint = Checkpoint.load({str(tiny_folder)!r})\n"
        "print(StopMatcher(checkpoint, {'stop': 'c'}).feed(checkpoint.render('abcd')))\n"
        "LLM(checkpoint)"
    )
    assert done.stdout == "ab\n"
    assert "'local' extra" in done.stderr


def test_a_script_that_never_closes_its_llm_exits_cleanly(tiny_folder):
    done = python(
        f"from endstop import LLM; llm = LLM({str(tiny_folder)!r})\n"
        "stream = llm.stream('a', n=64, ignore_eos=True); next(stream)"
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)


def test_the_wheel_holds_every_source_file(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-w", "-o", tmp_path, ROOT], check=True)
    files = [p for p in (ROOT / "src").rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    packed = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {str(path.relative_to(ROOT / "src")) for path in files} <= set(packed)
