"""tqtensor.DataLoader against torch's, on real workers."""

import collections
import dataclasses
import gc
import io
import os
import random
import signal

import numpy as np
import pytest
import torch
from batches import DTYPES, assert_same, jagged, noise
from processes import linux_only, mapped_segments, open_descriptors, segment_of
from torch.utils import data

import tqtensor

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass
class Box:
    rows: list


class Noisy(data.Dataset):
    """Draws from each generator that a worker seeds."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        image = torch.rand(3, 40, 40)
        return {
            "pair": Pair(image, index),
            "array": np.random.rand(2000),
            "x": random.random(),
            "name": f"n{index}",
        }


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info().id
        return (torch.rand(9000) + worker for _ in range(5 + 9 * worker))


class Calls(data.Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def ragged(samples):
    return Box([sample["pair"].image.flatten()[: 100 * sample["pair"].label] for sample in samples])


def epochs(cls, dataset, count=2, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    loader = cls(dataset, **{"num_workers": 2} | options)
    return [list(loader) for _ in range(count)], torch.rand(1)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Noisy(), {"batch_size": 4, "shuffle": True}),
        (Noisy(), {"batch_size": 4, "drop_last": True, "persistent_workers": True, "prefetch_factor": 1}),
        (Noisy(), {"batch_size": 7, "collate_fn": ragged}),
        (Noisy(), {"batch_size": None}),
        (Noisy(), {"batch_sampler": [[3], [1, 2]], "num_workers": 0}),
        (
            Noisy(),
            {
                "batch_size": 8,
                "multiprocessing_context": "spawn",
                "persistent_workers": True,
                "num_workers": 1,
            },
        ),
        (Stream(), {"batch_size": 2}),
    ],
)
def test_same_batches_as_torch(dataset, options):
    assert_same(*(epochs(cls, dataset, **options) for cls in (tqtensor.DataLoader, data.DataLoader)))


def unchanged(sample):
    return sample


def through_a_worker(function, length=1):
    return list(tqtensor.DataLoader(Calls(function, length), None, num_workers=1, collate_fn=unchanged))


@linux_only
def test_every_kind_of_value():
    def make(seed):
        rng = random.Random(seed)
        tensors = [
            noise(rng, rng.choice(DTYPES), rng.choices([0, 1, 3, 50], k=rng.randrange(4))) for _ in range(20)
        ]
        strided = [
            torch.arange(24).view(2, 3, 4).permute(2, 0, 1),
            torch.arange(9)[::2],
            torch.ones(1).expand(3),
        ]
        return (
            tensors,
            strided,
            torch.tensor([1j]).conj(),
            np.arange(5000.0),
            np.ones((90, 90)).T,
            np.array(["a"] * 5000),
        )

    assert_same(through_a_worker(make, 20), list(map(make, range(20))))


@linux_only
def test_what_packing_would_change_stays():
    def make(_):
        ids, images = torch.arange(5), torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        special = [
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2, requires_grad=True),
            torch.eye(2).to_sparse(),
        ]
        return {
            "ids": ids,
            "labels": ids,
            "images": images,
            "special": special,
            "set": {1},
            "j": jagged([1, 2]),
        }

    torch.manual_seed(0)
    (batch,) = through_a_worker(make)
    assert batch["ids"] is batch["labels"]
    assert batch["images"].is_contiguous(memory_format=torch.channels_last)
    parameter, leaf, sparse = batch["special"]
    assert (type(parameter), leaf.requires_grad, sparse.is_sparse) == (torch.nn.Parameter, True, True)
    assert_same(batch["j"], jagged([1, 2]))
    assert batch["set"] == {1}


def test_tensors_of_a_batch_are_independent():
    ((a, b, c),) = through_a_worker(
        lambda _: (torch.ones(9000), torch.ones(9000), torch.ones(9001, dtype=torch.int8))
    )
    torch.save([a, b, c], io.BytesIO())
    weight = torch.ones((), requires_grad=True)
    loss = (a * weight).sum()
    b += weight
    (loss + b.sum()).backward()
    assert weight.grad == 18000


@linux_only
def test_memory_is_recycled_and_kept_labels_do_not_hold_their_images():
    gc.collect()
    before = open_descriptors(), len(mapped_segments())
    dataset = Calls(lambda index: (torch.full((5000,), index), index), 400)
    labels, segments = [], set()
    for images, label in tqtensor.DataLoader(dataset, 2, num_workers=1):
        assert torch.equal(images, label[:, None].expand_as(images))
        labels.append(label)
        segments.add(segment_of(images))
    del images
    gc.collect()
    assert None not in segments
    assert len(segments) <= 8
    assert torch.equal(torch.cat(labels), torch.arange(400))
    assert len(mapped_segments()) == before[1]
    assert open_descriptors() <= before[0] + 6  # the queues' threads close their pipes in their own time


@linux_only
def test_kept_batches_cost_no_descriptors():
    before = open_descriptors()
    batches = through_a_worker(lambda index: [torch.full((size,), index) for size in range(500, 600)], 100)
    assert open_descriptors() <= before + 6
    assert all((row == index).all() for index, rows in enumerate(batches) for row in rows)


@linux_only
def test_kept_batches_cost_the_worker_no_descriptors():
    dataset = Calls(lambda _: [open_descriptors()] + [torch.ones(9000)] * 8, 30)
    counts = [batch[0].item() for batch in list(tqtensor.DataLoader(dataset, num_workers=1))]
    assert max(counts) <= counts[0] + 2 * 8 * 3  # the batches on their way, twice each at most


def test_a_batch_with_many_large_fields():
    dataset = Calls(lambda index: [torch.full((3000,), index + field) for field in range(50)], 6)
    assert_same(*(epochs(cls, dataset, 1, batch_size=2) for cls in (tqtensor.DataLoader, data.DataLoader)))


def test_a_persistent_loader_that_is_left_early():
    loader = tqtensor.DataLoader(
        Calls(lambda i: torch.full((9000,), i), 20), 2, num_workers=2, persistent_workers=True
    )
    for _ in range(20):
        assert next(iter(loader))[:, 0].tolist() == [0, 1]
    assert torch.cat([batch[:, 0] for batch in loader]).tolist() == list(range(20))
    assert loader.collate_fn is data.default_collate


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda index: {}[index], KeyError, "Caught KeyError in DataLoader worker process 0"),
        (lambda index: torch.ones(9000 + index), RuntimeError, "stack expects each tensor to be equal size"),
        (lambda index: None, TypeError, "default_collate: batch must contain"),
        (lambda index: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "DataLoader worker"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        list(tqtensor.DataLoader(Calls(function), 2, num_workers=1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_pinning():
    options = {"batch_size": 4, "pin_memory": True}
    ours, theirs = (epochs(cls, Noisy(), **options) for cls in (tqtensor.DataLoader, data.DataLoader))
    assert_same(ours, theirs)
    assert ours[0][0][0]["pair"].image.is_pinned()
