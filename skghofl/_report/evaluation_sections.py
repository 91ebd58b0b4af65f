"""What the report says of evaluations."""

from functools import partial

import pandas as pd

from skghofl._base.errors import counted
from skghofl._evaluation.entries import LOCAL
from skghofl._evaluation.evaluation import Evaluation, leader
from skghofl._evaluation.tasks.classes import ClassTask
from skghofl._evaluation.tasks.labels import LabelTask
from skghofl._evaluation.text import (
    as_text,
    comparison_text,
    describe_protection,
    style_of,
    verdict,
)
from skghofl._report import evaluation_plots as plots
from skghofl._report.section import Section, plot_height

_MOST_MODELS = 6  # in one plot


def evaluation_sections(evaluation: Evaluation, metric: str) -> list[Section]:
    scores = evaluation.scores()
    first = leader(scores, metric)
    ranked = [first, *scores[metric].drop(first).sort_values(ascending=False).index]
    chosen = {*ranked[:_MOST_MODELS], LOCAL}
    shown = [name for name in evaluation.models if name in chosen]
    drawn = Evaluation(entry for name in shown for entry in evaluation.entries_of(name))
    entries, sections = evaluation.entries_of(), [_overall(evaluation, scores, first)]
    if len(shown) < len(ranked):
        best = style_of(metric).in_words
        sections[0].say(f"The plots show the {_MOST_MODELS} models of the highest {best}.")
    if len(ranked) > 1:
        sections.append(_comparison(evaluation, metric, first))
    if not all(entry.sites[1:] for entry in entries):
        sections.append(_sites(evaluation.scores(by_site=True), metric, first, chosen))
    task, table = entries[0].task, evaluation.per_class(first)
    if len(table) > 1 or "ppv" in table:  # else it repeats the overall scores
        sections.append(_labels(evaluation, first, table))
    if isinstance(task, ClassTask):
        advice = "Below the diagonal a model is overconfident; skghofl calibrate helps."
        sections[0].plot(f"Reliability. {advice}", plots.plot_reliability, drawn)
    if isinstance(task, ClassTask | LabelTask):
        sections.append(_thresholds(evaluation, drawn, first, table["rows"]))
    return sections


def _overall(evaluation: Evaluation, scores: pd.DataFrame, first: str) -> Section:
    section, row = Section("How good is it?"), scores.loc[first]
    # Where one class is common, always predicting it is accurate too.
    names = [name for name in evaluation.entries_of(first)[0].task.metrics if pd.notna(row[name])]
    values = [f"{row[n]:.1%}" if style_of(n).is_percent else f"{row[n]:.3f}" for n in names]
    found = ", ".join(f"{style_of(n).in_words} {v}" for n, v in zip(names, values, strict=True))
    where = f"{counted(row.rows, 'row')} at {counted(row.sites, 'site')}"
    section.say(f"On {where}, {first} has {found or 'no known score'}.", verdict=True)
    section.table(*as_text(scores))
    section.say(
        "The brackets are 95% intervals. They allow for rows that share a subject where a site "
        "named its subjects, and elsewhere take the rows to be independent."
    )
    for sentence in describe_protection(evaluation):
        section.say(sentence)
    if (scores["sites"] < len(evaluation.sites)).any():
        section.say("Not every site evaluated every model, so compare the models site by site.")
    return section


def _comparison(evaluation: Evaluation, metric: str, first: str) -> Section:
    section, table = Section("Is one model better?"), evaluation.compare(metric, first)
    if found := verdict(table, metric):
        section.say(found, verdict=True)
    section.table(*comparison_text(table, metric), n_text=2)
    section.say(
        "Each line is of the sites that evaluated both models. A lead counts as real where p is "
        "under 0.05. That speaks of more rows from these sites, and not of other sites."
    )
    if not table["paired"].all():
        section.say(
            "An unpaired test misses small differences. For a paired one, each site evaluates the "
            "models in one run."
        )
    return section


def _sites(by_site: pd.DataFrame, metric: str, first: str, drawn: set[str]) -> Section:
    section, models = Section("At which sites?"), by_site.index.get_level_values("model")
    if LOCAL in models and first != LOCAL and "accuracy" in by_site:
        gains = (by_site["accuracy"][first] - by_site["accuracy"][LOCAL]).dropna()
        if len(gains):
            section.say(
                f"Against its own local-only model, {first} is more accurate at "
                f"{(gains > 0).sum()} of {counted(len(gains), 'site')} and less at "
                f"{(gains < 0).sum()}. The mean change is {100 * gains.mean():+.1f} points.",
                verdict=True,
            )
            section.say(
                "A local-only model knows its site's class mix, and cannot predict a class that "
                "the site lacks. Balanced accuracy leaves the mix out."
            )
    caption = f"The {style_of(metric).in_words} at each site."
    section.plot(caption, plots.draw_site_scores, by_site[models.isin(drawn)], metric)
    table = by_site.swaplevel().sort_index(level=0, sort_remaining=False)
    section.table(*as_text(table), n_text=2)
    return section


def _labels(evaluation: Evaluation, first: str, table: pd.DataFrame) -> Section:
    if table.index.name == "class":
        section, height = Section("On which classes?"), plot_height(len(table))
        section.plot(
            f"Confusion of {first}.", plots.plot_confusion, evaluation, first, height=height
        )
    else:
        section = Section(f"On which {table.index.name}s?")
    section.table(*as_text(table))
    if "ppv" in table:
        section.say(
            "PPV is the share of the rows taken for it that are of it, and NPV the share of the "
            "rest that are not. Both hold for the mix of the evaluated rows alone."
        )
    return section


def _thresholds(evaluation: Evaluation, drawn: Evaluation, first: str, sizes: pd.Series) -> Section:
    section = Section("At other thresholds?")
    section.say("Each curve is of one against the rest, with a dot where the model predicts now.")
    if sizes.index.name == "class":
        section.say("skghofl calibrate --sensitivity or --specificity moves it along the curve.")
    if sizes.index.name == "class" and len(sizes) == 2:  # so there is room for every model
        rarer = sizes.idxmin()  # the other class's ROC is its mirror image
        section.plot(f"ROC for {rarer}.", partial(plots.plot_roc, label=rarer), drawn)
        for label in sizes.index:
            of_label = partial(plots.plot_precision_recall, label=label)
            section.plot(f"Precision and recall for {label}.", of_label, drawn)
    else:
        section.plot(f"ROC of {first}.", plots.plot_roc, evaluation, first)
        section.plot(
            f"Precision and recall of {first}.", plots.plot_precision_recall, evaluation, first
        )
    return section
