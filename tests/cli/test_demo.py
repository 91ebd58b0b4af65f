import re
from pathlib import Path

from tests.helpers import downloaded


def test_the_federation_beats_every_site_with_a_pretrained_encoder(cli, monkeypatch):
    downloaded("timm/resnet18.a1_in1k")
    monkeypatch.setattr("skghofl._cli.demo.N_TRAIN", 200)
    monkeypatch.setattr("skghofl._cli.demo.N_TEST", 60)
    *alone, together = map(float, re.findall(r"([\d.]+)%", cli("demo", "--keep", "study")))
    assert len(alone) == 4
    assert together > max(80, *alone)
    # The kept files give the same result through the commands.
    cli("fit", *Path("study").glob("*.stats"), "-o", "m")
    assert f"Accuracy: {together}%" in cli("predict", "m", "study/test", "-o", "out.csv")
