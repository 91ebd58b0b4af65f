"""The paths that keep a GPU busy. Each also runs on the CPU, so only the device is new."""

import threading
import time
from functools import partial

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone

from skghofl import SkghoflWarning, TimmEmbedder, collect_stats
from skghofl._features import feeding
from skghofl._features.networks import encoder as encoder_module
from skghofl._features.networks.image_encoder import folded
from tests.helpers import DEVICES, assert_same_stats, picture, write_images


@pytest.fixture
def ahead(monkeypatch):
    """Makes a CPU read ahead from then on, as a GPU does."""
    return lambda: monkeypatch.setattr(feeding, "in_turn", feeding.ahead)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_cache", [False, True])
def test_decoding_ahead_changes_no_row_and_skips_the_same_files(
    embedder, ahead, device, has_cache, tmp_path
):
    paths, labels = write_images(tmp_path / "site", per_class=13)
    fed = clone(embedder).set_params(device=device, cache=tmp_path / "c" if has_cache else None)
    for each in (embedder, fed):
        each.set_params(batch_size=5, precision="float32")
    rows, whole = embedder.transform(paths), paths[22].read_bytes()
    paths[22].write_bytes(b"not a picture")
    with pytest.warns(SkghoflWarning, match="Skipped 1 input"):
        stats = collect_stats(embedder, paths, labels, skip_unreadable=True)
    ahead()
    with pytest.raises(ValueError, match=r"green.9\.png"):
        fed.transform(paths)
    with pytest.warns(SkghoflWarning, match="Skipped 1 input"):
        assert_same_stats(collect_stats(fed, paths, labels, skip_unreadable=True), stats, 1e-3)
    paths[22].write_bytes(whole)
    assert_allclose(fed.transform(paths), rows, atol=1e-6 if device == "cpu" else 1e-2)


def test_remarks_come_back_from_the_decoders(embedder, ahead, site):
    paths = site[1]
    for path in paths[5:8]:
        Image.fromarray(np.full((8, 8), 3000, "u2")).save(path)
    ahead()
    with pytest.warns(SkghoflWarning, match=r"3 pictures \(such as .*green.1\.png\) came out"):
        embedder.set_params(n_jobs=2, batch_size=5).transform(paths)


@pytest.fixture
def on_a_device(embedder, monkeypatch):
    """Any name but "cpu" takes a GPU's path."""
    monkeypatch.setattr(encoder_module, "resolve_device", lambda asked: "cpu:0")
    return embedder.fit([picture()])


def test_a_device_takes_one_batch_at_a_time_and_goes_on_while_the_caller_is_busy(on_a_device):
    decoded, running, most, all_done = set(), [], {"decoded": 0, "running": 0}, threading.Event()

    def prepare(item):
        decoded.add(item.value)
        return item.value

    def run(names, precision):
        running.append(names)
        time.sleep(0.005)
        most["decoded"] = max(most["decoded"], len(decoded))
        most["running"] = max(most["running"], len(running))
        running.pop()
        decoded.difference_update(names)
        if names == ["9"]:
            all_done.set()
        return np.array([names], float)

    on_a_device._prepare, on_a_device.encoder()._run = prepare, run
    batches = on_a_device.embed_all((n, [str(n)]) for n in range(10))
    assert next(batches)[0] == 0
    assert all_done.wait(30)
    assert [(tag, rows[0, 0]) for tag, rows, _ in batches] == [(n, n) for n in range(1, 10)]
    assert most["running"] == 1
    assert most["decoded"] <= 2


def test_few_batches_of_a_data_sets_images_are_read_ahead():
    numbers = iter(range(100))
    next(feeding.ahead(len, ((n, [np.ones(1)]) for n in numbers)))
    assert next(numbers) == 3


@pytest.mark.parametrize("collects", [False, True])
def test_an_error_stops_the_work_ahead(on_a_device, site, collects):
    paths, threads = ["absent.png", *site[1] * 20], set(threading.enumerate())
    on_a_device.set_params(batch_size=2)
    run = partial(collect_stats, on_a_device, y=[0] * 241) if collects else on_a_device.transform
    with pytest.raises(ValueError, match="absent") as caught:  # which keeps the frames alive
        run(paths)
    assert caught.traceback
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= threads


@pytest.mark.parametrize(("side", "expected"), [(224, 128), (518, 83), (2048, 5)])
def test_a_gpus_batch_is_bounded_in_bytes(on_a_device, side, expected):
    pixels = torch.zeros(side * side * 3 // 4)  # of four bytes each
    embedder = TimmEmbedder(torch.nn.AdaptiveAvgPool1d(1), preprocess=lambda _: pixels)
    assert embedder.inputs_per_batch() == expected


def test_a_device_that_fails_gives_way_to_the_cpu_unless_it_was_named(embedder, monkeypatch):
    expected = embedder.transform([picture()])
    # This device computes nothing, and raises as one that lacks an operator does.
    monkeypatch.setattr(encoder_module, "resolve_device", lambda asked: "meta")
    monkeypatch.setattr("skghofl._features.base.resolve_device", str)
    with pytest.warns(SkghoflWarning, match=r"On meta, the encoder fails .* so the CPU is used"):
        rows = embedder.set_params(device="auto").transform([picture()])
    assert_array_equal(rows, expected)
    with pytest.raises(ValueError, match=r"On cuda, the encoder fails .* device='cpu'"):
        embedder.set_params(device="cuda").transform([picture()])


class OnAGpu(torch.nn.Flatten):
    """Stands for a module whose weights refuse the CPU's tensors until they are moved."""

    is_moved = False

    def cpu(self):
        self.is_moved = True
        return self

    def forward(self, batch):
        if not self.is_moved:
            raise RuntimeError("Expected all tensors to be on the same device")
        return batch

    def forward_intermediates(self, batch, indices=None):
        return self(batch), [batch, batch[:, :1]][: len(indices or "ab")]

    def forward_head(self, batch):
        return batch


def test_a_module_on_a_gpu_is_probed_as_a_copy_on_the_cpu():
    module = OnAGpu()
    embedder = TimmEmbedder(module, preprocess=lambda _: torch.ones(3, 2, 2), layers="all")
    assert embedder.transform([picture()]).shape == (1, 3 + 12)
    assert not module.is_moved


class Hungry(torch.nn.Module):
    def __init__(self, most, error):
        super().__init__()
        self.most, self.error = most, error

    def forward(self, batch):
        if len(batch) > self.most:
            raise self.error
        return batch


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("Invalid buffer size: 12.25 GB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_batch_that_does_not_fit_runs_in_parts(error):
    pictures = [picture(seed, size=(2, 2)) for seed in range(11)]
    embedder = TimmEmbedder(Hungry(3, error), preprocess=lambda p: np.array(p)[:2, :2])
    assert_allclose(embedder.transform(pictures), np.reshape(pictures, (11, -1)))
    with pytest.raises(ValueError, match="even one input"):
        TimmEmbedder(Hungry(0, error), preprocess=np.array).transform(pictures)


def test_a_batch_that_cannot_be_copied_to_the_device_runs_in_parts(embedder, monkeypatch):
    pictures, to = [picture(seed) for seed in range(5)], torch.Tensor.to
    expected = embedder.transform(pictures)

    def copy(tensor, *args, **kwargs):
        if tensor.ndim == 4 and len(tensor) > 2:
            raise torch.OutOfMemoryError
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", copy)
    assert_allclose(embedder.transform(pictures), expected, atol=1e-5)
    assert embedder.encoder()._most_at_once == 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no cuda device")
def test_a_gpu_that_is_short_of_memory_still_embeds(embedder):
    pictures = [picture(seed) for seed in range(512)]
    expected = clone(embedder).set_params(device="cuda").transform(pictures)
    embedder.set_params(device="cuda", batch_size=512).fit(pictures)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        rows = embedder.transform(pictures)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert embedder.encoder()._most_at_once < 512
    assert_allclose(rows, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "tf_mobilenetv3_small_075"])
def test_folding_removes_batch_norm_and_keeps_the_output(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0)
    network(torch.randn(4, 3, 64, 64) + 1)  # running statistics that are not the identity
    faster, x = folded(network.eval(), torch.randn(1, 3, 64, 64)), torch.randn(2, 3, 64, 64)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in faster.modules())
    torch.testing.assert_close(faster(x), network(x), atol=1e-4, rtol=1e-4)


def test_a_convolution_whose_output_is_used_twice_is_not_folded():
    class Branching(torch.nn.Sequential):
        def forward(self, x):
            return self[1](y := self[0](x)) + y

    network = Branching(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)).eval()
    network[1].running_mean += 1
    assert folded(network, torch.ones(1, 3, 2, 2)) is network


def test_precision_is_recorded_and_keeps_no_sites_apart(embedder, site):
    _, paths, labels = site
    exact = collect_stats(embedder, paths, labels)
    half = collect_stats(clone(embedder).set_params(precision="bfloat16"), paths, labels)
    assert "precision" not in exact.provenance
    assert half.provenance["precision"] == "bfloat16"
    assert (exact + half).provenance["precision"] == "bfloat16, float32"
