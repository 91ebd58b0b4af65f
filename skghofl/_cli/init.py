"""``skghofl init``"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from skghofl._base.errors import InputError, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import study_settings
from skghofl._cli.roster import parse_sites, show_roster
from skghofl._features.text_embedder import DEFAULT_TEXT_MODEL
from skghofl._features.timm_embedder import DEFAULT_MODEL
from skghofl._study.study import Study

# Written out, so that sites on different releases still agree.
_USUAL_ENCODERS = {"image": DEFAULT_MODEL, "text": DEFAULT_TEXT_MODEL}


def init(
    context: typer.Context,
    output: opt.Output = Path("study.toml"),
    name: Annotated[str | None, typer.Option(help="By default, the file's.")] = None,
    kind: Annotated[
        Literal["image", "text", "features"] | None,
        typer.Option(help="What the sites hold.", show_default="by their input"),
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=KEY]", help="A site, with its public key's file. Repeatable."),
    ] = None,
    classes: opt.Classes = None,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="OTHER=LABEL", help="A site's own word for a label. Repeatable."),
    ] = None,
    moments: opt.Moments = None,
    encoder: opt.Encoder = None,
    resize: opt.Resize = None,
    text_pooling: opt.TextPooling = None,
    max_length: opt.MaxLength = None,
    power: opt.Power = None,
    normalize: opt.Normalize = None,
    center: opt.Center = None,
    random_features: opt.RandomFeatures = None,
    sketch: opt.Sketch = None,
    min_count: opt.MinCount = None,
    small_classes: opt.SmallClasses = None,
    secure_sum: Annotated[
        bool, opt.privacy_option("--secure-sum", help="Mask uploads; the server sees their sum.")
    ] = False,
    epsilon: opt.Epsilon = None,
    delta: opt.Delta = None,
    noise: Annotated[
        Literal["site", "server"] | None,
        opt.privacy_option(help="Who adds it.", show_default="site, or server after a secure sum"),
    ] = None,
    max_norm: opt.MaxNorm = None,
    max_rows_per_subject: opt.MaxRowsPerSubject = None,
) -> None:
    """As the coordinator: write a study file, which fixes the settings for every site."""
    opt.check_output(output, [])
    if output.exists():
        raise InputError(f"{output} exists, and uploads may rest on it. Give -o another name.")
    settings = opt.given({"encoder": _USUAL_ENCODERS.get(kind or "")}) | study_settings(
        context.params
    )
    labels: dict[str, list[str]] = {label: [] for label in settings.pop("labels", ())}
    for other, label in opt.parse_pairs("--alias", alias, "OTHER=LABEL").items():
        if label not in labels:
            raise InputError(
                f"--alias names {label!r}, but --classes has {listing(labels) or 'none'}."
            )
        labels[label].append(other)
    study = Study(name=name or output.stem, labels=labels, sites=parse_sites(site), **settings)
    study.save(output)
    say(f"Wrote {output}. Hand it to every site, for `skghofl stats --study {output}`.")
    show_roster(study)
