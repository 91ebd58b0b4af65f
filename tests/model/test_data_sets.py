"""Data sets, loaders and iterables give the statistics of their rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import make_pipeline
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from skghofl import (
    GaussianHeadClassifier,
    RidgeHeadRegressor,
    SkghoflWarning,
    Study,
    TableEncoder,
    collect_stats,
    evaluate,
    fit_from_stats,
    private_stats,
)
from skghofl._io import data_sets
from tests.helpers import assert_same_stats, stats_of
from tests.model.test_columns import COLUMNS, patients

Y = np.arange(50) % 3
X = np.random.default_rng(0).normal(size=(50, 4)) + 9 * np.eye(4)[Y]
PAIRS = TensorDataset(torch.tensor(X), torch.tensor(Y))
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(label=Y)
TEXTS, TOPICS = ["ripe pear", "fast car", "a pear", "old car"] * 2, ["food", "cars"] * 4


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def one_buffer():
    buffer = np.empty(4)
    for row, label in zip(X, Y, strict=True):
        buffer[:] = row
        yield buffer, label


FORMS = {
    "data set": lambda: PAIRS,
    "list of pairs": lambda: list(zip(X, Y, strict=True)),
    "loader": lambda: DataLoader(PAIRS, batch_size=7),
    "shuffled": lambda: DataLoader(PAIRS, batch_size=2, shuffle=True),
    "unbatched loader": lambda: DataLoader(PAIRS, batch_size=None),
    "loader's iterator": lambda: iter(DataLoader(PAIRS, batch_size=7)),
    "streaming loader": lambda: DataLoader(Stream(PAIRS), batch_size=7),
    "zip": lambda: zip(X.tolist(), Y, strict=True),
    "reused buffer": one_buffer,
    "batches": lambda: ((X[at : at + 7], Y[at : at + 7]) for at in range(0, 50, 7)),
    "vectors": lambda: ({"embedding": x.tolist(), "label": y} for x, y in zip(X, Y, strict=True)),
    "records": lambda: TABLE.to_dict("records"),
    "loader of records": lambda: DataLoader(TABLE.to_dict("records"), batch_size=7),
    "chunks": lambda: (TABLE[at : at + 7] for at in range(0, 50, 7)),
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_every_form_is_collected_and_evaluated(make, monkeypatch):
    monkeypatch.setattr(data_sets, "_SPOOL_BYTES", 999)
    stats = collect_stats(None, make())
    assert_same_stats(stats, stats_of(X, Y))
    assert_same_stats(Study().collect(make(), client="oslo"), stats)
    models = {kind: GaussianHeadClassifier(kind).fit_stats(stats) for kind in ("lda", "nb")}
    assert evaluate(models, make()).scores().accuracy.min() == 1


def test_labels_and_weights_may_be_given_by_position():
    weights = np.arange(50)
    for make in (lambda: iter(X), lambda: DataLoader(X, batch_size=7), FORMS["loader"]):
        found = collect_stats(None, make(), Y + 1, sample_weight=weights)
        assert_same_stats(found, stats_of(X, Y + 1, weights=weights))
    assert collect_stats(None, DataLoader(TensorDataset(PAIRS.tensors[0]), 7)).counts == [50]
    assert collect_stats(None, PAIRS, use_labels=False).counts == [50]


@pytest.mark.filterwarnings("ignore:.*were scaled down")
def test_private_statistics_take_a_loaders_labels():
    noised = private_stats(DataLoader(PAIRS, 7), classes=[0, 1, 2], epsilon=100, delta=1e-5)
    assert noised.counts == pytest.approx([17, 17, 16], abs=8)


def test_columns_are_named_as_in_a_file():
    table = TABLE.rename(columns={"label": "kind"}).assign(mrn=np.arange(50) // 25, note="x")
    rows = table.to_dict("records")
    named = {"label_column": "kind", "subject_column": "mrn", "ignore": "note"}
    assert_same_stats(collect_stats(None, rows, **named, exact=True), stats_of(X, Y))
    with pytest.raises(ValueError, match="subject"):
        collect_stats(None, rows, min_count=3, **named, exact=True)
    with pytest.warns(SkghoflWarning, match="label_column"):
        collect_stats(None, rows, ignore="note", exact=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([DataLoader(PAIRS, 7, shuffle=True), Y], "shuffles"),
        ([PAIRS, Y[:9]], "more rows"),
        ([PAIRS, [*Y, 1]], "50 rows but there are 51"),
        ([Stream(zip(X, Y, strict=True))], r"iter\(X\)"),
        ([iter([])], "no rows"),
        ([TensorDataset(*PAIRS.tensors, PAIRS.tensors[1])], "not one value"),
        ([DataLoader(TensorDataset(*PAIRS.tensors, PAIRS.tensors[1]), 2)], "not one value"),
        ([zip(X, np.eye(4)[Y], strict=True)], "not one value"),
        ([zip(X, [*Y[:49], None], strict=True)], "Row 49"),
        ([iter([(X[:9], Y[:8])])], "equal length"),
    ],
)
def test_what_would_be_misread_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        collect_stats(None, *given)


def test_an_image_folders_classes_go_by_name(embedder, site, weights):
    folder = site[0]
    expected, images = collect_stats(embedder, folder), ImageFolder(folder, PILToTensor())
    loader = DataLoader(Subset(images, range(12)), batch_size=5, shuffle=True)
    for given in (ImageFolder(folder), loader, ConcatDataset([images])):
        assert_same_stats(collect_stats(embedder, given), expected, 1e-5)
    mapped = ImageFolder(folder, target_transform=lambda number: number // 2)
    assert collect_stats(embedder, mapped).counts.tolist() == [8, 4]
    found = Study(encoder=embedder.model).collect(images, client="a", weights=weights)
    assert found.classes.tolist() == ["blue", "green", "red"]
    (folder / "amber").symlink_to(folder / "red")
    with pytest.raises(ValueError, match="number their classes differently"):
        collect_stats(embedder, ConcatDataset([images, ImageFolder(folder)]))


def test_a_loader_of_texts():
    step = HashingVectorizer(n_features=16)
    loader = DataLoader(list(zip(TEXTS, TOPICS, strict=True)), batch_size=2)
    for given in ([loader], [iter(loader)], [DataLoader(TEXTS, batch_size=2), TOPICS]):
        assert_same_stats(
            collect_stats(step, *given, exact=True), collect_stats(step, TEXTS, TOPICS, exact=True)
        )


def test_hugging_face_data_sets(embedder, site):
    datasets = pytest.importorskip("datasets")
    _, paths, labels = site
    pictures = datasets.Dataset.from_dict(
        {"image": [Image.open(path).copy() for path in paths], "label": labels, "id": range(12)}
    ).class_encode_column("label")
    expected = collect_stats(embedder, paths, labels, exact=True)
    for given in (pictures, pictures.to_iterable_dataset(), pictures.with_format("torch")):
        assert_same_stats(collect_stats(embedder, given, exact=True), expected, 1e-5)
    model = make_pipeline(embedder, GaussianHeadClassifier()).fit(paths, labels)
    assert evaluate(model, pictures).scores().accuracy.min() == 1

    step = HashingVectorizer(n_features=16)
    texts = datasets.Dataset.from_dict({"sentence": TEXTS, "topic": TOPICS, "id": range(8)})
    found = collect_stats(step, texts, text_column="sentence", label_column="topic", exact=True)
    assert_same_stats(found, collect_stats(step, TEXTS, TOPICS, exact=True))
    assert_same_stats(collect_stats(step, texts["sentence"], texts["topic"], exact=True), found)
    vectors = datasets.Dataset.from_dict({"embedding": X, "label": Y})
    for given in (datasets.Dataset.from_pandas(TABLE), vectors, vectors.with_format("numpy")):
        assert_same_stats(collect_stats(None, given, exact=True), stats_of(X, Y), 1e-5)
    assert_same_stats(collect_stats(None, vectors, vectors["label"], exact=True), stats_of(X, Y))
    with pytest.raises(ValueError, match="splits 'train'"):
        collect_stats(None, datasets.DatasetDict(train=vectors), exact=True)


def forms_of(table):
    datasets = pytest.importorskip("datasets")
    rows, hugging_face = table.to_dict("records"), datasets.Dataset.from_pandas(table)
    yield from (rows, Stream(rows), hugging_face, hugging_face.to_iterable_dataset())
    yield (table[at : at + 7] for at in range(0, len(table), 7))
    yield DataLoader(table.fillna({"pain": ""}).to_dict("records"), batch_size=7, shuffle=True)


@pytest.mark.parametrize(
    ("answers", "task"),
    [
        ({"label": ["a", "b", "c"]}, {}),
        ({"days": [1.5, 4, 9.25]}, {"task": "regression", "targets": ["days"]}),
        (
            {"cough": [0, 1], "fever": [1, 1, 0]},
            {"task": "multilabel", "targets": ["cough", "fever"]},
        ),
        ({"label": ["a|b", "b", "none"]}, {"task": "multilabel", "targets": ["a", "b"]}),
    ],
)
def test_listed_columns_tasks_and_a_holdout_serve_every_data_set(answers, task):
    table = patients()[0].assign(**{name: np.resize(v, 180) for name, v in answers.items()})
    study, options = Study(id="", columns=COLUMNS, **task), {"holdout": 0.3, "exact": True}
    expected = study.collect(table, client="a", **options)
    assert expected.counts.sum() == 126
    for given in forms_of(table):
        assert_same_stats(study.collect(given, client="a", **options), expected)


@pytest.mark.parametrize(
    ("task", "y"),
    [("regression", X[:, 0] * 2), ("regression", X[:, :2] * 2), ("multilabel", np.eye(3)[Y])],
)
def test_a_pairs_second_part_may_be_its_targets(task, y):
    pairs, subjects = TensorDataset(PAIRS.tensors[0], torch.tensor(y)), np.arange(50) // 2
    options = {"task": task, "subjects": subjects, "holdout": 0.3, "exact": True}
    expected = collect_stats(None, X, y, **options)
    vectors = [{"embedding": x.tolist(), "labels": v.tolist()} for x, v in zip(X, y, strict=True)]
    loaders = DataLoader(pairs, batch_size=7), iter(DataLoader(pairs, batch_size=7))
    for given in (pairs, loaders[0], vectors):
        assert_same_stats(collect_stats(None, given, **options), expected)
    assert_same_stats(collect_stats(None, PAIRS, y, **options), expected)
    whole = collect_stats(None, X, y, task=task, exact=True)
    assert_same_stats(collect_stats(None, loaders[1], task=task, exact=True), whole)


def test_a_data_sets_held_out_subjects_are_evaluated():
    rows = TABLE.assign(label=X.sum(1), subject=np.arange(50)).to_dict("records")
    stats = collect_stats(None, rows, task="regression", holdout=0.4, exact=True)
    model = fit_from_stats(RidgeHeadRegressor(alpha=0), stats)
    assert evaluate(model, rows, holdout=0.4).scores().r2.min() == pytest.approx(1)


def test_hugging_faces_numbered_labels_and_categories_go_by_name():
    datasets = pytest.importorskip("datasets")
    lists = [[0, 2], [], [1], [2]] * 5
    features = {
        "pain": datasets.ClassLabel(names=["severe", "none", "mild"]),
        "labels": datasets.Sequence(datasets.ClassLabel(names=["joy", "fear", "pride"])),
    }
    given = datasets.Dataset.from_dict(
        {"pain": [0, 1, 2, 2, -1] * 4, "labels": lists}, datasets.Features(features)
    )
    encoder = TableEncoder({"pain": COLUMNS["pain"]})
    found = collect_stats(encoder, given, task="multilabel", exact=True)
    assert found.feature_names[3:] == ("target joy", "target fear", "target pride")
    assert found.means[0] == pytest.approx([0.2, 0.4, 0.2, 0.25, 0.25, 0.5])


def test_the_input_of_a_pair_may_be_its_columns():
    (table, y), encoder = patients(), TableEncoder(COLUMNS)
    pairs = list(zip(table.fillna({"pain": ""}).to_dict("records"), y.tolist(), strict=True))
    expected = collect_stats(encoder, table, y, holdout=0.3)
    for given in (pairs, iter(pairs), DataLoader(pairs, batch_size=7)):
        assert_same_stats(collect_stats(encoder, given, holdout=0.3), expected)


def test_a_survey_reads_no_item_whose_label_it_does_not_need():
    read = []

    class Counted(TensorDataset):
        def __getitem__(self, position):
            read.append(position)
            return super().__getitem__(position)

    collect_stats(None, Counted(*PAIRS.tensors), Y, exact=True)
    with_y = read.count(49)
    collect_stats(None, Counted(*PAIRS.tensors), exact=True)
    assert read.count(49) - with_y == with_y + 1
