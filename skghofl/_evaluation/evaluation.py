"""Sites' evaluations of models, which add into those of the pooled rows."""

import copy
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.params import check_number
from skghofl._base.types import PathLike, State
from skghofl._evaluation import comparison, metrics
from skghofl._evaluation.counts import (
    OWN_TEMPERATURE,
    TEMPERATURES,
    Counts,
    stored_table,
    table_state,
)
from skghofl._evaluation.entries import (
    Entry,
    Register,
    count_sites,
    noised_total,
    overall,
    require_classes,
    require_exact,
    total,
    totals,
)
from skghofl._evaluation.pairs import Pairs
from skghofl._evaluation.protect_cover import Cover
from skghofl._evaluation.protect_sums import EvaluationSums, are_masked, open_masked
from skghofl._evaluation.subjects import Clusters
from skghofl._evaluation.target_scores import each_target
from skghofl._evaluation.target_sums import TargetSums
from skghofl._evaluation.thresholds import Aim, heated, point_at, survives_heating
from skghofl._evaluation.turns import sensitivities
from skghofl._heads.fitted import FittedHead
from skghofl._io.container import check_version, read_file, write_file
from skghofl._model.chain import Chain
from skghofl._stats.statistics import starts_sum
from skghofl._study.exit import Exit
from skghofl._study.settings import StudySettings

Model = TypeVar("Model")

LOCAL = "local only"
OTHER = "(another class)"
_VERSION = 2
_FURTHER: dict[str, Any] = {"clusters": Clusters, "pairs": Pairs, "cover": Cover}  # if present
_LEAST_ROWS = 100  # below which a temperature or a threshold is mostly chance
_NOTABLE_FALL = 0.01  # in a class's sensitivity
MOST_CLASSES = 2**14  # the confusion matrix then takes 2 GiB


class Evaluation:
    r"""Counts of how models did at sites, from which the scores of the pooled rows follow.

    It is made by `evaluate` or `load`, and evaluations add (``a + b``, ``sum([...])``). Models
    meet by their content, whatever each site called them. Intervals are at 95%, and allow for
    rows that share a subject. Methods take a ``model`` by its name, by default the first, and a
    ``site``, by default all together.

    See Also
    --------
    evaluate : Make an evaluation at a site.
    write_report : Show evaluations on one page.
    plot_site_scores : Draw each site's scores.

    Notes
    -----
    With :math:`h` hits among :math:`n` independent rows and :math:`t = 1.96`, accuracy,
    sensitivity and specificity have Wilson's interval,

    .. math::

        \frac{h + t^2/2 \pm t\sqrt{h(n - h)/n + t^2/4}}{n + t^2}.

    AUROC comes from histograms of the scores, and its interval from DeLong's variance. For the
    calibration error, rows fall in 15 equal bins by their highest probability. If those
    probabilities add up to :math:`u_b` in bin :math:`b`, which has :math:`h_b` hits,

    .. math::

        \text{ECE} = \frac{1}{n} \sum_b \lvert u_b - h_b \rvert.

    :doc:`/theory` has the other formulas.

    References
    ----------
    - Wilson, *Probable Inference, the Law of Succession, and Statistical Inference*, 1927.
    - DeLong, DeLong and Clarke-Pearson, *Comparing the Areas under Two or More Correlated
      Receiver Operating Characteristic Curves: A Nonparametric Approach*, 1988.

    Examples
    --------
    >>> from skghofl import GaussianHeadClassifier, evaluate
    >>> head = GaussianHeadClassifier().fit([[0], [1], [8], [9]], ["cat", "cat", "dog", "dog"])
    >>> oslo = evaluate(head, [[2], [3]], ["cat", "dog"], client="oslo")
    >>> lima = evaluate(head, [[1], [7]], ["cat", "dog"], client="lima")
    >>> (oslo + lima).scores()["accuracy"].tolist()
    [0.75]
    """

    def __init__(self, _entries: Iterable[Entry]) -> None:
        self._hold(Register(_entries))

    def _hold(self, register: Register) -> Self:
        self._held, self._size = register.entries, len(register.entries)
        self._registers = [register]  # for the next sum to take over
        return self

    @cached_property
    def _entries(self) -> list[Entry]:
        return list(islice(self._held.values(), self._size))

    @cached_property
    def _ids(self) -> dict[str, str]:
        firsts: dict[str, str] = {}
        for entry in self._entries:
            firsts.setdefault(entry.model, entry.name)
        names = Counter(firsts.values())
        return {
            name if names[name] == 1 else f"{name} ({model[-6:]})": model
            for model, name in sorted(firsts.items(), key=lambda item: item[1] == LOCAL)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Evaluation, (self._entries,)  # without the entries of later sums

    @property
    def models(self) -> tuple[str, ...]:
        """The models' names. Each site's own model goes by ``"local only"``."""
        return tuple(self._ids)

    @property
    def sites(self) -> tuple[str, ...]:
        """Who evaluated; a random id stands for a site that gave no name."""
        return tuple(dict.fromkeys(site for entry in self._entries for site in entry.sites))

    def scores(self, *, by_site: bool = False) -> pd.DataFrame:
        """Tabulate each model's scores, over all the sites that evaluated it or at each.

        Parameters
        ----------
        by_site : bool, default=False
            Give a row for each model and site, in place of one for each model.

        Returns
        -------
        DataFrame
            The columns are ``rows``, ``sites``, ``accuracy``, ``balanced_accuracy``, ``auroc``
            (the mean of each class's against the rest) and ``calibration_error`` (NaN for a head
            without probabilities). Each score has its interval beside it, as in ``accuracy_low``
            and ``accuracy_high``. For several labels a row, the scores are the labels' mean
            ``auroc`` and ``average_precision``. For numbers they are the mean ``r2``, and of a
            single target its ``rmse``, ``mae`` and ``bias``.
        """
        rows = {}
        for name in self.models:
            entries = self._of(name)
            groups = {(name, e.site): [e] for e in entries} if by_site else {name: entries}
            for key, group in groups.items():
                rows[key] = {"sites": count_sites(group), **overall(group)}
        table = pd.DataFrame.from_dict(rows, orient="index")
        return table.rename_axis(["model", "site"] if by_site else "model")

    def per_class(self, model: str | None = None, site: Any = None) -> pd.DataFrame:
        """Tabulate how well a model tells each class from the rest.

        Parameters
        ----------
        model : str, default=None
            The name of a model; by default the first.
        site : str, default=None
            The name of a site; by default all together.

        Returns
        -------
        DataFrame
            A row for each class, with ``rows``, ``sensitivity``, ``specificity``, ``auroc``, and
            the predictive values ``ppv`` and ``npv``. Each score has its interval beside it, as
            in ``auroc_low`` and ``auroc_high``. Of several labels a row, each also has its
            ``average_precision``. Of numbers, each has ``rmse``, ``mae``, ``bias`` and ``r2``.
        """
        entries = self._of(model, site)
        if task := entries[0].task:
            title = "target" if task == "regression" else "label"
            return pd.DataFrame(
                each_target(total(entries)), pd.Index(entries[0].classes, name=title)
            )
        index = pd.Index(entries[0].classes, name="class")
        noised = noised_total(entries)
        return pd.DataFrame(
            noised.per_class() if noised else metrics.per_class(*totals(entries)), index
        )

    def confusion(self, model: str | None = None, site: Any = None) -> pd.DataFrame:
        """Tabulate truth by prediction.

        Parameters
        ----------
        model : str, default=None
            The name of a model; by default the first.
        site : str, default=None
            The name of a site; by default all together.

        Returns
        -------
        DataFrame
            Weighted counts, with a row for each true class and a column for each predicted one.
            Any classes that the model lacks share a last row, ``"(another class)"``.
        """
        require_classes(entries := self._of(model, site), "A confusion matrix")
        classes, counts = entries[0].classes, total(entries).confusion
        table = pd.DataFrame(counts, [*classes, OTHER], classes)
        table = table.rename_axis(index="truth", columns="prediction")
        return table if counts[-1].any() else table[:-1]

    def compare(self, metric: str | None = None, model: str | None = None) -> pd.DataFrame:
        """Test one model against each of the others, at the sites that evaluated both.

        Parameters
        ----------
        metric : {"accuracy", "balanced_accuracy", "auroc"}, default=None
            The score to compare; by default accuracy. Several labels a row are compared by
            ``auroc``, and numbers by ``r2``.
        model : str, default=None
            The name of a model; by default the highest scoring of those that most sites
            evaluated, other than ``"local only"``.

        Returns
        -------
        DataFrame
            A row for the ``model`` and each ``rival``, with their number of ``sites``, the model's
            lead as ``difference``, its interval, and a two-sided ``p_value``. The test is
            ``paired`` if each site evaluated the two in one run, on the same classes. Otherwise
            it takes their errors to be independent, and so misses small differences.
        """
        metric = metric_for(self, metric)
        model = leader(self.scores(), metric) if model is None else model
        ours, rivals = self._of(model), [name for name in self.models if name != model]
        rows = [comparison.difference(ours, self._of(rival), metric) for rival in rivals]
        index = pd.MultiIndex.from_product([[model], rivals], names=["model", "rival"])
        return pd.DataFrame(rows, index, comparison.COLUMNS)

    def calibrate(
        self,
        model: Model,
        *,
        reject_rate: float = 0.05,
        sensitivity: Mapping[Any, float] | None = None,
        specificity: Mapping[Any, float] | None = None,
    ) -> Model:
        """Return a copy of an evaluated model, with the temperature and thresholds found here.

        Parameters
        ----------
        model : head or Pipeline
            The very model that the sites evaluated. It is left as it is.
        reject_rate : float, default=0.05
            The share of rows of known classes that may be taken for none of them, from 0 to 0.5.
        sensitivity : mapping of one class to a share, default=None
            An operating point, such as ``{"ill": 0.9}``: the class is predicted from the highest
            threshold that finds this share of its evaluated rows.
        specificity : mapping of one class to a share, default=None
            Or from the lowest threshold that spares this share of the other rows.

        Returns
        -------
        head or Pipeline
            The copy. Its head has a ``reject_threshold_``, which ``rejects`` applies, and, if it
            gives probabilities, a ``temperature_`` chosen for a low calibration error. With an
            ``operating_point_``, which ``predict`` and exports obey, the temperature stays as it
            is if there are over two classes or priors for each client.

        Warns
        -----
        SkghoflWarning
            If the temperature lowers a class's sensitivity on the evaluated rows by over a point.
            It can where the priors are unequal, as it divides the evidence and not the priors.
        """
        check_number("reject_rate", reject_rate, 0, 0.5)
        aim = Aim.of(sensitivity=sensitivity, specificity=specificity)
        calibrated = copy.deepcopy(model)
        fitted = Chain.of(calibrated).fitted_head("The model")
        head, counts = fitted.estimator, counts_for(self, fitted)
        if (n_known := counts.outcomes[:-1].sum()) == 0:
            raise InputError("No evaluated row is of a class that the model has. Check the labels.")
        if n_known < _LEAST_ROWS:
            warn(f"With only {n_known:g} rows, the temperature and the threshold are rough.")
        point = fitted.operating_point
        if aim is not None:
            point = point_at(aim.label, bin_ := aim.bin_in(counts, fitted), fitted)
            aim.warn_if_rough(counts, fitted.column_of(aim.label), bin_)
        if head.probabilistic and (point is None or survives_heating(fitted)):
            factor = metrics.best_temperature(counts)
            if point is None:
                _warn_of_falls(changes_at(self, fitted, factor))
            else:
                point = heated(point, fitted, factor)
            head.temperature_ = fitted.temperature * factor
        if point is not None:
            head.operating_point_ = point
        head.reject_threshold_ = metrics.reject_threshold(counts, reject_rate)[0]
        return calibrated

    def without(self, *sites: Any) -> "Evaluation":
        """Leave some sites out.

        Parameters
        ----------
        *sites : str
            Their names. At least one site must remain.

        Returns
        -------
        Evaluation
            That of the other sites.
        """
        names = {client_name(site) for site in sites}
        if not names < set(self.sites):
            raise InputError(f"Name some, and not all, of the sites {listing(self.sites)}.")
        self._check_apart(names)
        return Evaluation(entry for entry in self._entries if entry.site not in names)

    def _check_apart(self, sites: set[str]) -> None:
        if hidden := sites & {s for e in self._entries if e.sites[1:] for s in e.sites}:
            raise InputError(f"{listing(sorted(hidden))} was masked, and is known only in the sum.")

    def _of(self, model: str | None, site: Any = None) -> list[Entry]:
        model = self.models[0] if model is None else model
        if model not in self._ids:
            raise InputError(f"There is no model {model!r}, only {listing(self.models)}.")
        entries = [entry for entry in self._entries if entry.model == self._ids[model]]
        if chosen := [e for e in entries if site is None or e.site == client_name(site)]:
            return chosen
        self._check_apart({client_name(site)})
        raise InputError(f"{model} was evaluated at {listing(e.site for e in entries)} alone.")

    def save(self, path: PathLike) -> None:
        """Write a versioned, checksummed file, whole or not at all.

        Unless `evaluate` was given ``exact=True``, the file counts rows in groups of five
        subjects, so that it tells no one's label. Its AUROC and calibration differ a little.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        if not any(entry.leaving for entry in self._entries):
            write_entries(self._entries, path)
            return
        client = None if self.sites[1:] else self.sites[0]
        way = Exit(
            study=StudySettings(id=""),
            what="an evaluation",
            kind="evaluation",
            client=client,
            path=path,
        )
        way.release(EvaluationSums(as_they_leave(self._entries), 1, write_entries))

    @classmethod
    def load(cls, path: PathLike, *others: PathLike) -> "Evaluation":
        """Open a file written by `save` or ``skghofl evaluate``.

        Parameters
        ----------
        path : str or path-like
            The file to open.
        *others : str or path-like
            More files to add to it. Masked evaluations open only so, all together, with any
            answers to their roll call.

        Returns
        -------
        Evaluation
            The counts that the files hold.
        """
        if others or are_masked([path]):
            return read_evaluations([path, *others])

        def entry(state: State) -> Entry:
            classes = tuple(map(str, state["classes"]))
            if len(classes) > MOST_CLASSES:
                raise ValueError(f"it has over {MOST_CLASSES:,} classes")
            site, model, name = (str(state[key]) for key in ("site", "model", "name"))
            counts = (
                TargetSums.from_state(state, classes)
                if "task" in state
                else Counts.from_state(state, len(classes))
            )
            further: dict[str, Any] = {
                key: kind.from_state(state[key], len(classes))
                for key, kind in _FURTHER.items()
                if key in state
            }
            if "turns" in state:
                further["turns"] = stored_table(state["turns"], len(classes), len(TEMPERATURES))
            return Entry(site, model, name, classes, counts, os.fspath(path), **further)

        def build(state: State) -> "Evaluation":
            check_version(state["version"], _VERSION)
            if not state["entries"]:
                raise ValueError("it holds no counts")
            return cls(map(entry, state["entries"]))

        return read_file(path, {"evaluation": build})

    def __add__(self, other: object) -> "Evaluation":
        if not isinstance(other, Evaluation):
            return NotImplemented
        further = entries_of(other)
        try:
            register = self._registers.pop()
        except IndexError:
            register = Register(self._entries)
        register.admit(further)
        return Evaluation.__new__(Evaluation)._hold(register)

    def __radd__(self, other: object) -> "Evaluation":
        return self if starts_sum(other) else NotImplemented

    def __repr__(self) -> str:
        return f"<Evaluation of {listing(self.models)} at {listing(self.sites)}>"


def as_they_leave(entries: Iterable[Entry]) -> list[Entry]:
    found = []
    for entry in entries:
        if isinstance(entry.leaving, str):
            raise InputError(entry.leaving)
        found.append(entry.leaving or entry)
    return found


def write_entries(entries: Sequence[Entry], path: PathLike) -> None:
    stored = [
        {name: getattr(entry, name) for name in ("site", "model", "name", "classes")}
        | entry.counts.to_state()
        | ({} if entry.turns is None else {"turns": table_state(entry.turns)})
        | {name: own.to_state() for name in _FURTHER if (own := getattr(entry, name))}
        for entry in entries
    ]
    write_file(path, "evaluation", {"version": _VERSION, "entries": stored})


def entries_of(evaluation: Evaluation, model: str | None = None) -> list[Entry]:
    """Those of a model, by its name, or else all."""
    return evaluation._entries if model is None else evaluation._of(model)  # noqa: SLF001 (the package's one way in)


def metric_for(evaluation: Evaluation, metric: str | None) -> str:
    return comparison.chosen_metric(metric, entries_of(evaluation)[0].task)


def leader(scores: pd.DataFrame, metric: str) -> str:
    """The highest scoring of the shared models that most sites evaluated."""
    is_shared = ~scores.index.str.startswith(LOCAL)
    ranked = scores[is_shared if is_shared.any() else slice(None)]
    return str(ranked.sort_values(["sites", metric], ascending=False, kind="stable").index[0])


def scores_at(evaluation: Evaluation, head: FittedHead, aim: Aim) -> pd.DataFrame:
    """The class's scores on the evaluated rows, at the operating point of this aim."""
    counts, clusters, _ = totals(_entries_for(evaluation, head))
    found = metrics.at_threshold(
        counts, clusters, head.column_of(aim.label), aim.bin_in(counts, head)
    )
    return pd.DataFrame(found, pd.Index([aim.label], name="class"))


def counts_for(evaluation: Evaluation, head: FittedHead) -> Counts:
    return total(_entries_for(evaluation, head))


@dataclass(frozen=True)
class Changes:
    """Scores on the evaluated rows, before and after a change of temperature."""

    accuracy: tuple[float, float]
    calibration_error: tuple[float, float]
    sensitivities: pd.DataFrame | None  # of the classes with rows; None if a file cannot tell


def changes_at(evaluation: Evaluation, head: FittedHead, factor: float) -> Changes:
    counts = total(entries := _entries_for(evaluation, head))
    steps = OWN_TEMPERATURE, int(np.argmin(np.abs(TEMPERATURES - factor)))
    table = None
    if all(entry.turns is not None for entry in entries):
        turns = reduce(operator.add, (entry.turns for entry in entries))
        before, after = (sensitivities(counts, turns, step) for step in steps)
        table = pd.DataFrame({"before": before, "after": after}, entries[0].classes).dropna()
    rows, _, hits = counts.calibration.sum(2)
    errors = metrics.calibration_errors(counts)
    both = operator.itemgetter(*steps)
    return Changes(both(hits / rows), both(errors), table)


def _warn_of_falls(changes: Changes) -> None:
    before, after = changes.accuracy
    accuracy = f"accuracy goes from {before:.1%} to {after:.1%}"
    cure = (
        "If that is too dear, use the model as it was, or one fitted with "
        f"{setting('priors', 'uniform')}, whose predictions no temperature changes."
    )
    if (table := changes.sensitivities) is None:
        if not np.isclose(before, after):
            warn(
                f"With unequal priors, the new temperature changes predictions: {accuracy}. The "
                "evaluation cannot tell in which classes, so evaluate the new model."
            )
        return
    falls = (table["before"] - table["after"]).sort_values(ascending=False, kind="stable")
    if fallen := list(falls.index[falls > _NOTABLE_FALL + 1e-9]):
        worst = table.loc[fallen[0]]
        others = f", and it falls for {listing(fallen[1:])} too" if fallen[1:] else ""
        warn(
            "With unequal priors, the new temperature changes predictions: the sensitivity of "
            f"{fallen[0]!r} falls from {worst['before']:.1%} to {worst['after']:.1%}{others}, "
            f"while {accuracy}. {cure}"
        )


def _entries_for(evaluation: Evaluation, head: FittedHead) -> list[Entry]:
    wanted = head.id
    if entries := [entry for entry in entries_of(evaluation) if entry.model == wanted]:
        require_exact(entries, "Calibration")
        return entries
    raise InputError(
        f"The sites evaluated {listing(evaluation.models)}, but not this very model. Give the one "
        "that they had, or have them evaluate this one."
    )


def read_evaluations(paths: Sequence[PathLike]) -> Evaluation:
    if are_masked(paths):
        return Evaluation(open_masked(paths, None))
    return Evaluation(entry for path in paths for entry in entries_of(Evaluation.load(path)))
