import os
import runpy
import shutil

import numba
import pytest

from endstop.kernels import disk_cache, triton_cache

KERNEL = "from endstop.kernels.cpu import serial\n@serial\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """The home is a file, since not even root can write below one."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    disk_cache._say_that_nothing_is_kept.cache_clear()
    (tmp_path / "kernel.py").write_text(KERNEL)
    return lambda: runpy.run_path(str(tmp_path / "kernel.py"), run_name="builtins")["double"]


def test_a_kernel_is_kept_where_it_can_be(load_kernel, caplog):
    first, second = load_kernel(), load_kernel()
    assert (first(2), second(3), len(second.stats.cache_hits), caplog.text) == (4, 6, 1, "")


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_kernel_runs_where_nothing_can_be_written(load_kernel, tmp_path, caplog, from_the_start):
    kernel = None if from_the_start else load_kernel()
    shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
    (tmp_path / "__pycache__").touch()
    assert (kernel or load_kernel())(2) == 4
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_triton_gets_a_folder_that_it_can_write(tmp_path, monkeypatch):
    from triton.runtime.cache import FileCacheManager

    (tmp_path / "home").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "home" / "cache"))
    with pytest.raises(NotADirectoryError):
        FileCacheManager("key")
    with triton_cache.give_triton_a_folder.__wrapped__():
        assert os.path.isfile(FileCacheManager("key").put(b"code", "kernel"))
