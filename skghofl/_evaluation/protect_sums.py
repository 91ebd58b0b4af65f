"""Evaluations as whole numbers under the secure sum, and as releases with noise."""

import hashlib
import json
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, byte_size, listing
from skghofl._base.types import AnyArray, FloatArray, IntArray, PathLike, State
from skghofl._evaluation.counts import N_BINS, N_CONFIDENCES, TEMPERATURES, Counts
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.pairs import Pairs
from skghofl._evaluation.protect_cover import Cover, from_release, release_size, to_release
from skghofl._evaluation.subjects import Clusters
from skghofl._evaluation.target_sums import TargetSums, shapes_of
from skghofl._io.container import kind_of, read_file
from skghofl._io.targets import Targets
from skghofl._privacy.masked import Files, Masked, check_digit
from skghofl._privacy.masks import Round, from_pairs, to_pairs
from skghofl._privacy.shared_noise import UNIT, SharedNoise
from skghofl._study.outputs import ALL_SITES

KIND = "masked evaluation"
_MOST_BYTES = 2**30
_SPARSE = {"outcomes", "scores", "typicality", "recalls", "turns", "both"}


@dataclass(frozen=True)
class Model:
    """What is public of an entry."""

    id: str
    name: str
    classes: tuple[str, ...]
    task: str | None = None


def topic_of(models: Sequence[Model]) -> str:
    """Each set of models has masks of its own, in whatever order a site gives them."""
    facts = sorted((model.id, model.classes) for model in models)
    return f"evaluation {hashlib.sha256(json.dumps(facts).encode()).hexdigest()}"


def _in_order(models: Sequence[Model]) -> list[Model]:
    return sorted(models, key=lambda model: model.id)


def _rivals(model: Model, models: Sequence[Model]) -> tuple[str, ...]:
    if model.task:
        return tuple(m.id for m in _in_order(models) if m.id != model.id)
    return tuple(m.id for m in _in_order(models) if m.id < model.id and m.classes == model.classes)


def _shapes(model: Model, models: Sequence[Model]) -> dict[str, tuple[int, ...]]:
    """The same at every site. The marks count the sites that have each optional part."""
    n_classes, n_rivals = len(model.classes), len(_rivals(model, models))
    if model.task:
        own = shapes_of(Targets(model.task, model.classes))
        return own | {"rivals": (n_rivals, *own["products"]), "marks": (n_rivals,)}
    size = n_classes + 1
    return {
        "outcomes": (size, n_classes),
        "scores": (2 * n_classes, N_BINS),
        "typicality": (2, N_BINS),
        "calibration": (3, len(TEMPERATURES), N_CONFIDENCES),
        "brier": (len(TEMPERATURES),),
        "turns": (n_classes, len(TEMPERATURES)),
        "products": (n_classes, 4, 4),
        "recalls": (2 * size, 2 * size),
        "ranks": (3, size),
        "both": (n_rivals * size, size),
        "pair_ranks": (n_rivals, 3),
        "marks": (3,),
    }


def _sizes(models: Sequence[Model], *, is_noised: bool) -> list[int]:
    """A check digit, and then one release, or each model's arrays."""
    if is_noised:
        return [1, size_of_release(models)]
    return [1, *(sum(map(math.prod, _shapes(m, models).values())) for m in _in_order(models))]


def size_of_release(models: Sequence[Model]) -> int:
    return sum(release_size(len(model.classes)) for model in models)


def check_size(models: Sequence[Model], *, is_noised: bool) -> None:
    # Drawing noise takes about a minute for each million numbers.
    size, most = (
        8 * sum(_sizes(models, is_noised=is_noised)),
        _MOST_BYTES // (16 if is_noised else 1),
    )
    if size > most:
        raise InputError(
            f"A protected evaluation holds every cell, here {byte_size(size)}, over the limit of "
            f"{byte_size(most)}. Evaluate fewer models at once, or one of fewer classes."
        )


def _arrays(entry: Entry, rivals: Sequence[Entry]) -> State:
    if entry.task:
        known, none = entry.counts.rivals, 0 * entry.counts.arrays["products"]
        marks = [rival.model in known for rival in rivals]
        products = [known.get(rival.model, none) for rival in rivals]
        return {**entry.counts.arrays, "rivals": np.array(products), "marks": np.array(marks)}
    arrays: State = {**vars(entry.counts), **(vars(entry.clusters) if entry.clusters else {})}
    arrays |= {} if entry.turns is None else {"turns": entry.turns}
    links = [link for rival in rivals if (link := entry.against(rival))]
    if is_paired := 0 < len(links) == len(rivals):
        arrays["both"] = sparse.vstack([both for both, _ in links])
        arrays["pair_ranks"] = np.array([ranks for _, ranks in links])
    return arrays | {"marks": np.array([entry.turns is not None, bool(entry.clusters), is_paired])}


def _exact_numbers(entries: Sequence[Entry], n_sites: int) -> Iterator[IntArray]:
    by_id, models = {entry.model: entry for entry in entries}, models_of(entries)
    for model in _in_order(models):
        arrays = _arrays(by_id[model.id], [by_id[rival] for rival in _rivals(model, models)])
        parts = (
            arrays.get(name, np.zeros(shape)) for name, shape in _shapes(model, models).items()
        )
        numbers = np.concatenate(
            [np.ravel(p.toarray() if sparse.issparse(p) else p) for p in parts]
        )
        least = arrays["sizes"][1] if model.task else arrays["outcomes"].data.min()
        if not np.abs(numbers).max() * UNIT < 2.0**63 / n_sites or least < 1e-3:
            raise InputError(
                "These counts are out of the secure sum's range. Scale any sample weights, and "
                "check the unit of any number to predict."
            )
        yield np.rint(numbers * UNIT).astype(np.int64)


def _exact_entry(model: Model, models: Sequence[Model], values: FloatArray, cover: Cover) -> Entry:
    shapes, arrays = _shapes(model, models), dict[str, Any]()
    parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    for (name, shape), part in zip(shapes.items(), parts, strict=True):
        is_sparse = name in _SPARSE and len(shape) == 2
        arrays[name] = (sparse.csr_array if is_sparse else np.array)(part.reshape(shape))
    if model.task:
        found = zip(_rivals(model, models), arrays.pop("rivals"), arrays.pop("marks"), strict=True)
        rivals = {rival: own for rival, own, n_sites in found if n_sites == len(cover.sites)}
        sums = TargetSums(Targets(model.task, model.classes), arrays, rivals)
        return Entry(ALL_SITES, model.id, model.name, model.classes, sums, cover=cover)
    with_turns, with_clusters, with_pairs = arrays["marks"]
    counts, clusters = (
        kind(**{name: arrays[name] for name in kind.__dataclass_fields__})
        for kind in (Counts, Clusters)
    )
    pairs = Pairs(_rivals(model, models), arrays["both"], arrays["pair_ranks"])
    further: dict[str, Any] = {
        "counts": counts,
        "turns": arrays["turns"] if with_turns else None,
        "clusters": clusters if with_clusters else None,
        "pairs": pairs if with_pairs == len(cover.sites) else None,
    }
    return Entry(ALL_SITES, model.id, model.name, model.classes, cover=cover, **further)


def models_of(entries: Sequence[Entry]) -> list[Model]:
    return [Model(entry.model, entry.name, entry.classes, entry.task) for entry in entries]


def _noised_entries(
    models: Sequence[Model], numbers: IntArray, noise: SharedNoise, sites: Sequence[str], id_: str
) -> list[Entry]:
    cap = round(noise.sensitivity / math.sqrt(len(models)))
    release, deviation, found = noise.release(len(sites), id_), noise.deviation(len(sites)), {}
    for model in _in_order(models):
        own, numbers = np.split(numbers, [release_size(len(model.classes))])
        counts, tallies = from_release(own / UNIT, len(model.classes), deviation, cap)
        site, cover = ALL_SITES if sites[1:] else sites[0], Cover(tuple(sites), release, tallies)
        found[model.id] = Entry(site, model.id, model.name, model.classes, counts, cover=cover)
    return [found[model.id] for model in models]


@dataclass(frozen=True)
class EvaluationSums:
    """A site's counts on their way out."""

    entries: Sequence[Entry]
    cap: int  # of a subject's rows, under noise
    write: Callable[[Sequence[Entry], PathLike], None]

    def bounded(self) -> tuple[FloatArray, float]:
        """The models share one budget."""
        ordered = sorted(self.entries, key=lambda entry: entry.model)
        vector = np.concatenate([to_release(entry.counts) for entry in ordered])
        return vector, self.cap * math.sqrt(len(ordered))

    def with_noise(self, numbers: IntArray, noise: SharedNoise) -> Self:
        models, sites = models_of(self.entries), [self.entries[0].site]
        entries = _noised_entries(models, numbers, noise, sites, secrets.token_hex(8))
        return replace(self, entries=entries)

    def words(self, n_sites: int, noised: IntArray | None) -> Iterable[AnyArray]:
        numbers = _exact_numbers(self.entries, n_sites) if noised is None else [noised]
        return map(to_pairs, [np.zeros(1, np.int64), *numbers])

    def masked_state(self, masked: list[AnyArray], n_sites: int, *, is_noised: bool) -> State:
        return {
            "contributions": [{"client": self.entries[0].site, "part": None}],
            "models": [vars(model) for model in models_of(self.entries)],
        }

    def save(self, path: PathLike) -> None:
        self.write(self.entries, path)


@dataclass(frozen=True, eq=False)
class MaskedEvaluation(Masked):
    models: list[Model]
    noise: SharedNoise | None

    @classmethod
    def load(cls, path: PathLike) -> "MaskedEvaluation":
        return read_file(path, {KIND: partial(cls._from_state, path=path)})

    @classmethod
    def _from_state(cls, state: State, path: PathLike) -> "MaskedEvaluation":
        masked = Masked.of(state, path)
        models = [
            Model(str(own["id"]), str(own["name"]), tuple(map(str, own["classes"])), own["task"])
            for own in state["models"]
        ]
        noise = SharedNoise.from_state(state["noise"]) if "noise" in state else None
        forms = [(size, 2, "<u4") for size in _sizes(models, is_noised=bool(noise))]
        is_whole = [(*own.shape, own.dtype) for own in masked.segments] == forms
        if not (is_whole and models and masked.round.topic == topic_of(models)):
            raise ValueError("its numbers do not fit its header")
        return cls(**vars(masked), models=models, noise=noise)


def are_masked(paths: Sequence[PathLike]) -> bool:
    kinds = {path: kind_of(path) for path in paths}
    if KIND in kinds.values() and (plain := [p for p in paths if kinds[p] == "evaluation"]):
        raise InputError(
            f"{listing(plain)} is not masked, so it cannot join a secure sum. Its site should "
            f"evaluate again with {setting('key')}."
        )
    return KIND in kinds.values()


def open_masked(paths: Sequence[PathLike], expected: Round | None) -> list[Entry]:
    files, headers = Files(paths, expected), list[tuple[list[Model], SharedNoise | None]]()

    def segments() -> Iterator[list[AnyArray]]:
        for masked in files.read(MaskedEvaluation.load):
            headers.append((masked.models, masked.noise))
            if masked.noise != headers[0][1]:
                raise InputError(f"{masked.file} has other noise than the rest. Make it again.")
            yield masked.segments

    check, *numbers = map(from_pairs, files.opened_sum(segments()))
    check_digit(check[0])
    (models, noise), sites = headers[0], sorted(files.sites)
    if noise:
        return _noised_entries(models, numbers[0], noise, sites, files.round.binding[:16])
    values = dict(zip(_in_order(models), numbers, strict=True))
    return [_exact_entry(m, models, values[m] / UNIT, Cover(tuple(sites))) for m in models]
