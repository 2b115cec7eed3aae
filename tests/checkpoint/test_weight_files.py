import io
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

from endstop import CheckpointError
from endstop.checkpoint.weight_files import check_weight_folder


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data/0", bytes(200))
    return buffer.getvalue()


def index(*shards):
    return json.dumps({"weight_map": {str(i): name for i, name in enumerate(shards)}}).encode()


TENSORS, PICKLED = save({"a": np.ones(9), "b": np.ones(3)}, {"format": "pt"}), zipped()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"
ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX, WHOLE = "model.safetensors.index.json", {"model.safetensors": TENSORS}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": TENSORS}
SHARDED = {ONE: TENSORS, TWO: TENSORS, INDEX: index(ONE, TWO)}


def layers(*numbers, config=None):
    names = ["model.norm.weight", *(f"model.layers.{n}.mlp.experts.2.weight" for n in numbers)]
    return {
        "model.safetensors": save({name: np.ones(9) for name in names}),
        "config.json": json.dumps(config or {"num_hidden_layers": 3}).encode(),
    }


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (ADAPTER | {"training_args.bin": PICKLED, "optimizer.pt": PICKLED}, "merge_and_unload"),
        ({}, "no weight files"),
        ({"config.json": b"{}", "step-5/model.safetensors": TENSORS}, "no weight files"),
        ({INDEX: index(ONE, TWO)}, f"{ONE} is missing"),
        ({INDEX: index(ONE, TWO), ONE: TENSORS}, f"{TWO} is missing"),
        ({TWO: TENSORS}, f"{ONE} is missing"),
        ({"pytorch_model-1-of-3.bin": PICKLED}, "pytorch_model-2-of-3.bin is missing"),
        (SHARDED | {INDEX: index(ONE, TWO)[:-5]}, "index.json.*again"),
        (SHARDED | {TWO: b""}, f"{TWO} is empty"),
        (SHARDED | {"consolidated.safetensors": TENSORS[:-1]}, "consolidated.safetensors is cut"),
        ({"model.safetensors": bytes(len(TENSORS))}, "damaged"),
        ({"model.safetensors": POINTER}, "git lfs pull"),
        ({"pytorch_model.bin": POINTER}, "git lfs pull"),
        (layers(), "no tensor of layer 0"),
        (layers(0, 1), "no tensor of layer 2"),
        (layers(1, 2, config={"text_config": {"num_hidden_layers": 3}}), "no tensor of layer 0"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, files, message):
    with pytest.raises(CheckpointError, match=message):
        check_weight_folder(folder_of(tmp_path, files))


@pytest.mark.parametrize(("name", "whole"), [("model.safetensors", TENSORS), ("model.pt", PICKLED)])
def test_a_file_cut_anywhere_is_refused(tmp_path, name, whole):
    for length in range(len(whole)):
        with pytest.raises(CheckpointError, match=f"{name} is (cut|empty)"):
            check_weight_folder(folder_of(tmp_path, {name: whole[:length]}))
    check_weight_folder(folder_of(tmp_path, {name: whole}))


def test_a_link_is_followed(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("blobs/0")
    with pytest.raises(CheckpointError, match="link to blobs/0"):
        check_weight_folder(tmp_path)
    check_weight_folder(folder_of(tmp_path, {"blobs/0": TENSORS}))


@pytest.mark.parametrize(
    "files",
    [
        SHARDED | {"model-00001-of-00007.safetensors": b""},
        WHOLE | ADAPTER | {"._model.safetensors": b"macOS"},
        WHOLE | {INDEX: index(ONE, TWO)},
        WHOLE | {"pytorch_model.bin": POINTER, "pytorch_model.bin.index.json": index("gone.bin")},
        {"pytorch_model.bin": PICKLED, "optimizer.bin": b"", INDEX: index(ONE, TWO)},
        {"consolidated.safetensors": TENSORS, INDEX: index(ONE, TWO)},
        {f"model-0000{number}-of-00002.safetensors": TENSORS for number in range(3)},  # gpt-oss
        {ONE: TENSORS, INDEX: index(ONE)},
        {"weights/a.safetensors": TENSORS, INDEX: index("weights/a.safetensors")},
        {"model-rank-0-part-0.safetensors": TENSORS},
        {"model.gguf": b"GGUF" + bytes(99)},
        layers(0, 2, 3),
        layers(0, config={"num_layers": 1, "num_hidden_layers": 2}),  # LongCat
        layers(config={"n_layer": 1}),
        {"pytorch_model.bin": PICKLED, "config.json": layers()["config.json"]},
    ],
)
def test_a_whole_folder_passes_and_so_does_one_that_is_not_here(tmp_path, files):
    assert check_weight_folder(folder_of(tmp_path, files)) is None
    assert check_weight_folder(tmp_path / "elsewhere") is None
