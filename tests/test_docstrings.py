"""Every public docstring passes numpydoc's validation."""

import inspect

import pytest

import skghofl
from skghofl._stats.step import Step

validate = pytest.importorskip("numpydoc.validate")

LAYOUT = {"GL01", "GL02", "SS06"}  # a summary starts beside the quotes, and may take two lines
WHERE_THEY_APPLY = {"ES01", "EX01", "SA01"}  # more prose, examples and related names
# These implement a published method, or one of the theory page.
WITH_FORMULAS = [
    *(name for name in skghofl.__all__ if name.endswith("Classifier")),
    *("OTAligner", "FeatureMap", "add_noise"),
]


def public_names():
    for name in skghofl.__all__:
        yield name
        thing = getattr(skghofl, name)
        for base in thing.__mro__ if inspect.isclass(thing) else ():
            own = vars(base) if base.__module__.startswith("skghofl") else ()
            yield from (f"{name}.{m}" for m in own if m[0] != "_" and not m.endswith("_request"))


NAMES = [name for name in dict.fromkeys(public_names()) if "__" not in name]


def public(name):
    owner, _, member = name.partition(".")
    thing = getattr(skghofl, owner)
    return inspect.getattr_static(thing, member) if member else thing


def is_documented(name):
    """As in doc/conf.py: some members serve only the rest of the package."""
    thing, (owner, _, member) = public(name), name.partition(".")
    if not (isinstance(thing, property | classmethod) or callable(thing) or hasattr(thing, "fn")):
        return False
    if member and issubclass(getattr(skghofl, owner), Step) and not member.endswith("_"):
        return "\n---" in (inspect.getdoc(getattr(getattr(skghofl, owner), member)) or "")
    return member not in ("file_names", "fold_models", "entries_of")


@pytest.mark.parametrize("name", [name for name in NAMES if is_documented(name)])
def test_a_docstring_is_valid(name):
    allowed = LAYOUT | WHERE_THEY_APPLY
    if "." not in name and name != "SkghoflWarning":
        allowed -= {"SA01"}
    if name in ("ClassStatistics", "Evaluation"):
        allowed |= {"PR01"}  # users never call their constructors
    if isinstance(public(name), property):
        allowed |= {"RT01"}  # its summary says what it is
    errors = validate.validate(f"skghofl.{name}")["errors"]
    assert [f"{code}: {text}" for code, text in errors if code not in allowed] == []


@pytest.mark.parametrize("name", WITH_FORMULAS)
def test_a_method_shows_its_formula_and_its_sources(name):
    text = inspect.getdoc(public(name))
    assert ".. math::" in text
    assert "References\n----------" in text
