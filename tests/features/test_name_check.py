from types import SimpleNamespace

import huggingface_hub
import pytest


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    def metadata(url):
        if "/known/model/" not in url:
            error = OSError()
            error.response = None if "/offline/" in url else SimpleNamespace(status_code=404)
            raise error

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("resnet18.a1_in1kk --kind image", "Is it 'resnet18.a1_in1k'?"),
        ("resnet18.a1_in1kk", "--kind features"),
        ("facebook/dinov2-smal", "No encoder named 'facebook/dinov2-smal'"),
        ("our-own-embeddings", "--kind features"),
        ("nothing --kind image", "No encoder named 'nothing'"),
        ("some/thing --kind text", "No encoder named 'some/thing'"),
    ],
)
def test_a_slip_stops_the_coordinator(cli, tmp_path, flags, words):
    assert words in cli("init", "--encoder", *flags.split(), status=1)
    assert not (tmp_path / "study.toml").exists()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("resnet18", None),
        ("timm/resnet50.a1_in1k --kind image", None),
        ("known/model --kind text", None),
        ("hf-hub:known/model", None),
        ("resnet18.a1_in1kk --kind features", None),
        ("offline/model --kind image", "could not be checked"),
        ("./at-the-sites --kind image", "could not be checked"),
    ],
)
def test_other_names_pass(cli, flags, warning):
    output = cli("init", "--encoder", *flags.split())
    assert warning in output if warning else "Warning" not in output
