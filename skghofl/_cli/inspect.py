"""``skghofl inspect``"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer
from safetensors import safe_open

from skghofl._base.errors import InputError, counted, file_size, listing
from skghofl._base.params import options_of
from skghofl._cli.console import say, show_table
from skghofl._cli.evaluate import show_scores
from skghofl._cli.privacy import ledger, show_roll_call, show_roster
from skghofl._evaluation.entries import MaskedEvaluation
from skghofl._evaluation.evaluation import Evaluation
from skghofl._evaluation.search import SiteSearch
from skghofl._evaluation.text import describe_contents
from skghofl._io.container import foreign, read_metadata
from skghofl._io.files import KINDS, kind_in
from skghofl._io.schema import Schema
from skghofl._model.chain import named_steps
from skghofl._model.model_file import load_model
from skghofl._privacy.disclosure.scatters import describe_cut
from skghofl._privacy.masking.masks import Key, fingerprint
from skghofl._privacy.masking.recovery import Answer, RollCall
from skghofl._privacy.masking.rounds import MaskedFile
from skghofl._privacy.masking.uploads import MaskedUpload
from skghofl._privacy.noise.noising import describe_guarantee
from skghofl._stats.directions import height
from skghofl._stats.federation import read_uploads
from skghofl._stats.moments import covers
from skghofl._stats.state import small_classes
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import Uploads
from skghofl._study.study import Study

_MEANINGS = {
    "counts": "the number of rows in each class",
    "means": "the average row of each class",
    "diagonal_scatters": "how much each feature varies in each class",
    "pooled_scatter": "how features vary together, over all classes",
    "class_scatters": "how features vary together, in each class",
    "directions": "the directions in which each class varies most",
    "heights": "how many directions each class has",
    "scales": "the size of each direction",
    "exponents": "the unit of each feature, as a power of 2",
    "rest": "how features vary together outside those directions",
    "rest_rows": "the directions in which classes vary besides",
    "rest_diagonals": "how much each feature varies outside its class's directions",
    "is_cut": "which classes vary outside their directions",
    "withheld.variances": "how much each feature varies in the directions that were kept back",
    "fourth_moment": "how far rows lie from their average, to the fourth power",
    "noise.sums": "the variance of the noise in each class's sum",
    "likelihood.origin": "the average row, from which the next sums are measured",
    "likelihood.curvature": "how features vary together, weighted by a model's risks",
    "likelihood.pull": "where the site's rows pull the model's coefficients",
    "likelihood.gradient": "how far the refined model is from fitting the site's rows",
    "likelihood.products": "how that varies from one subject to the next",
    "likelihood.life": "the events and the subjects at risk, on a public grid of times",
}


def inspect(
    file: Annotated[Path, typer.Argument(help="Any file that skghofl wrote.")],
) -> None:
    """Show all that a file holds, and so what would leave the site."""
    kind = kind_in(file)
    if kind is None and file.suffix.lower() == ".toml":
        kind = "study"  # opening it will say what is wrong
    if kind is None or kind == "nothing":
        raise foreign(file)
    if kind not in _SHOWN:
        raise InputError(f"{file} holds {KINDS[kind].noun}. Open it with a program for those.")
    say(f"{file}: {KINDS[kind].noun}, {file_size(file)}", "bold")
    _SHOWN[kind](file)
    if KINDS[kind].use:
        metadata = read_metadata(file)
        say(f"\nWritten by {metadata['written_by']} in format {metadata['format_version']}.")
        say(f"Checksum verified: {metadata['sha256']}")


def _show_facts(facts: Iterable[tuple[str, object]]) -> None:
    say()
    show_table(["", ""], facts, n_text=2)
    say()


def _origin(summary: Summary) -> list[tuple[str, object]]:
    """Whose rows an upload has, masked or not, and how they were made."""
    facts: list[tuple[str, object]] = [
        *(("contributor", f"{c}, upload id {c.id}") for c in summary.contributions),
        ("features", summary.n_features),
    ]
    for each in summary.contributions:
        if each.left_out:
            counts = (
                f"{n_rows:,} {why.replace('_', ' ')}" for why, n_rows in each.left_out.items()
            )
            facts.append(("rows left out", f"{', '.join(counts)} (each rounded up)"))
    if summary.feature_names is not None:
        facts.append(("feature names", ", ".join(summary.feature_names)))
    return [*facts, *summary.spec.shown()]


def _show_uploads(file: Path) -> None:
    for position, (client, summary) in enumerate(read_uploads(file)):
        if client is not None:
            say(f"\nSite {client}", "bold")
        _show_statistics(summary)
        _show_arrays(file, "" if client is None else f"uploads.{position}.")
    say("\nThat is all: the file holds no image, file name or list of rows.")


def _show_statistics(summary: Summary) -> None:
    moments = summary.moments
    _show_facts([("moments", moments.level), *_origin(summary)])
    if guarantee := describe_guarantee(Uploads.of([summary])):
        say(f"{guarantee} Every number is noised, the counts too.\n")
    has_classes = summary.labelled and summary.spec.targets is None
    rows = [*zip(summary.classes, moments.counts, strict=True)] if has_classes else []
    rows.append(("(all)" if summary.labelled else "(no labels)", moments.counts.sum()))
    show_table(["Class", "Rows"], [(label, f"{count:,.10g}") for label, count in rows])
    say()
    if note := describe_cut(summary):
        say(f"{note}\n")
    if exposed := small_classes(summary):
        # Two rows follow from their mean and scatter; means alone give away a single one.
        say(
            f"Caution: {listing(exposed, len(exposed))} has only one or two rows, "
            "whose features can be worked out from this file.\n",
            "bold yellow",
        )
    if whole := _classes_shown_whole(summary):
        say(
            f"Caution: the file gives the whole covariance of {listing(whole)}, so whoever has the "
            "features of a candidate row can test whether it is in such a class.\n",
            "yellow",
        )
    if not guarantee and covers(moments.level, "pooled") and moments.dof < summary.n_features:
        say(
            "Caution: there are fewer rows than features, so whoever has the features of a "
            "candidate row can test whether it is one of them.\n",
            "yellow",
        )


def _classes_shown_whole(summary: Summary) -> list[str]:
    """Of compact moments, those with so few rows that their directions span them."""
    if (held := summary.moments.compact) is None:
        return []
    classes = zip(summary.classes, summary.moments.n_rows, held.stacks, strict=True)
    return [str(label) for label, n_rows, stack in classes if 1 < n_rows <= height(stack) + 1]


def _show_masked(file: Path) -> None:
    upload = MaskedUpload.load(file)
    labels = ", ".join(upload.header.classes)
    facts = [("moments", upload.level), ("public labels", labels), *_origin(upload.header)]
    if upload.likelihood is not None:
        facts.append(("sums of a likelihood", ", ".join(upload.likelihood["sums"])))
    _show_masks(upload, facts)


def _show_masked_evaluation(file: Path) -> None:
    masked = MaskedEvaluation.load(file)
    models = [(m.name, f"the id {m.id}, for {', '.join(m.task.labels)}") for m in masked.models]
    _show_masks(masked, [("site", masked.client), *models])


def _show_masks(masked: MaskedFile, contents: Iterable[tuple[str, object]]) -> None:
    facts = [*contents, ("round", masked.round.number)]
    facts += [(f"key of {site}", fingerprint(key)) for site, key in masked.round.roster.items()]
    if noise := masked.noise:
        facts.append(("noise", f"a share, for epsilon {noise.epsilon:g} and delta {noise.delta:g}"))
    _show_facts(facts)
    say(
        f"The rest is {sum(map(len, masked.segments)):,} numbers that are uniformly random to "
        "anyone without the keys. They hide the counts, and which classes the site holds."
    )
    if masked.shares is not None:
        say("Beside them are shares of its masks' seeds, each sealed for one site.")


def _show_answer(file: Path) -> None:
    answer = Answer.load(file)
    say(
        f"It is the answer of {answer.client!r}, and has {counted(len(answer.absent), 'site')} as "
        f"absent. Its {len(answer.content)} bytes serve to take masks off the sum, and depend on "
        "none of the site's data."
    )


def _show_evaluation(file: Path) -> None:
    evaluation = Evaluation.load(file)
    say(f"It is of {listing(evaluation.sites)}.\n")
    show_scores(evaluation, per_class=True)
    say(
        f"For each site and model it holds {describe_contents(evaluation)}. It holds no features, "
        "file name or list of rows."
    )


def _show_study(file: Path) -> None:
    study = Study.load(file)
    settings = {name: getattr(study, name) for name in (*options_of(Study), "holdout", "rare")}
    if isinstance(settings["center"], list):
        settings["center"] = f"a public mean of {counted(len(study.center), 'feature')}"
    _show_facts((name, value) for name, value in settings.items() if value is not None)
    if study.columns:
        show_table(["Column", "Read as"], ((c.name, c) for c in Schema(study.columns).columns), 2)
        say()
    if study.labels:
        rows = [(label, ", ".join(aliases)) for label, aliases in study.labels.items()]
        show_table(["Label", "Aliases"], rows, n_text=2)
        say()
    show_roster(study)


def _show_public_key(file: Path) -> None:
    say(f"Fingerprint: {fingerprint(file.read_text(errors='replace').strip())}")


def _show_key(file: Path) -> None:
    key = Key.load(file)
    say("It must never leave this site.")
    say(f"Public key: {key.public}\nFingerprint: {fingerprint(key.public)}")
    n_files = sum(" " not in name for name in key.masked)  # other entries are about roll calls
    say(f"It has masked {counted(n_files, 'round')}.")


def _show_arrays(file: Path, prefix: str) -> None:
    """List the arrays as the file stores them, so that none can go unmentioned."""
    rows = []
    with safe_open(file, "numpy") as stored:
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            if key.startswith(prefix):
                name, array = key.removeprefix(prefix), stored.get_slice(key)
                shape = " x ".join(f"{size:,}" for size in array.get_shape())
                rows.append((name, _MEANINGS.get(name, ""), shape, array.get_dtype()))
    show_table(["Numbers", "Meaning", "Shape", "Type"], rows, n_text=2)


def _show_model(file: Path) -> None:
    for _, step in named_steps(load_model(file)):
        say(f"\n{step!r}", "bold")
        show_table(["", ""], step.facts(), n_text=2)
        if step.per_client:
            say("Caution: a site's part reveals its means and covariance.", "yellow")
    say()
    _show_arrays(file, "steps.")


_SHOWN: dict[str, Callable[[Path], None]] = {
    "statistics": _show_uploads,
    "federation": _show_uploads,
    "model": _show_model,
    "evaluation": _show_evaluation,
    "search": lambda file: say(repr(SiteSearch.load(file))),
    "masked": _show_masked,
    "masked evaluation": _show_masked_evaluation,
    "roll call": lambda file: show_roll_call(RollCall.load(file)),
    "answer": _show_answer,
    "ledger": ledger,
    "key": _show_key,
    "public key": _show_public_key,
    "study": _show_study,
}
