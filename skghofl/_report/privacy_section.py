"""What the report says of privacy."""

from skghofl._base.errors import listing
from skghofl._evaluation.entries import LOCAL
from skghofl._evaluation.evaluation import Evaluation
from skghofl._evaluation.text import describe_contents, describe_protection
from skghofl._privacy.noising import describe_guarantee
from skghofl._report.section import Section
from skghofl._stats.state import small_classes
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import Uploads
from skghofl._study.study import Study


def privacy_section(
    sites: list[Summary], evaluation: Evaluation | None, study: Study | None, *, is_masked: bool
) -> Section:
    section = Section("What protects the rows?")
    is_secure = is_masked or (study is not None and study.secure_sum)
    if evaluation is not None:
        is_noised = bool(study and study.epsilon) or any(s.spec.bound for s in sites)
        _say_of_evaluations(section, evaluation, is_secure=is_secure, is_noised=is_noised)
    if sites:
        _say_of_uploads(section, sites, study, is_secure=is_secure)
    return section


def _say_of_evaluations(
    section: Section, evaluation: Evaluation, *, is_secure: bool, is_noised: bool
) -> None:
    if protections := describe_protection(evaluation):
        section.say(" ".join(protections))
        return
    claims = {"the secure sum": is_secure, "differential privacy": is_noised}
    held = " and ".join(claim for claim, is_held in claims.items() if is_held)
    outside = f", so they lie outside {held}" if held else ""
    section.say(
        f"The evaluations are neither masked nor noised{outside}. They show the server each "
        f"site's exact number of evaluated rows, and {describe_contents(evaluation)}. They hold "
        "no subject's id. This page gives scores by site.",
        verdict=bool(held),
    )
    if LOCAL in evaluation.models:
        section.say(
            "A local-only model is made from one site's training rows, so its counts tell of those "
            "too, such as which classes the site holds."
        )


def _say_of_uploads(
    section: Section, sites: list[Summary], study: Study | None, *, is_secure: bool
) -> None:
    bound, guard = sites[0].spec.bound, "The usual one, unless a site asked for exact files"
    if bound:
        guard = "None, as the rows are bounded for noise"
    elif study is not None and study.min_count:
        guard = f"At least {study.min_count} rows, or subjects, in each class"
    secure = "Yes: the server could read the uploads only as their sum"
    unnoised = "None yet: the server has still to add noise, so this page has no guarantee."
    guarantee = describe_guarantee(Uploads.of(sites)) or (unnoised if bound else "None")
    rows = [
        ("Secure sum", secure if is_secure else "Not in these files"),
        ("Disclosure guard", guard),
        ("Differential privacy", guarantee),
    ]
    if bound:
        rows.append(("Longest row", f"{bound.max_norm:g}"))
    section.table(["Of the uploads", ""], rows, 2)
    if exposed := [
        site.contributions[0].name if len(site.contributions) == 1 else "the sum"
        for site in sites
        if small_classes(site)
    ]:
        section.say(
            f"There are classes of one or two rows in {listing(exposed)}. Those rows' features can "
            "be worked out from the statistics."
        )
