import pytest

from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root, **options):
    batches = open_source(root, ReadOptions(**options)).batches(3)
    return [pair for batch in batches for pair in zip(batch.names, batch.labels, strict=True)]


def test_clutter_is_ignored_at_any_depth(tmp_path):
    clutter = [".ipynb_checkpoints/a.png", ".DS_Store", "Thumbs.db", "notes.txt", "._a.jpg"]
    for folder in (tmp_path, tmp_path / "cat", tmp_path / "cat/deep"):
        touch(folder, *clutter, "__MACOSX/a.jpg")
    touch(tmp_path, "cat/a.jpg")
    assert listed(tmp_path) == [("cat/a.jpg", "cat")]


def test_all_suffixes_subfolders_and_links_are_read_in_order(tmp_path):
    names = ["a.JPG", "b.jpeg", "c.webp", "d.tiff", "e.bmp", "more/f.png"]
    touch(tmp_path / "site/cat", *names)
    touch(tmp_path, "elsewhere/g.png")
    (tmp_path / "site/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "site/cat/loop").symlink_to(tmp_path / "site")
    expected = [(f"cat/{name}", "cat") for name in names] + [("dog/g.png", "dog")]
    assert listed(tmp_path / "site", labels="optional") == expected


def test_a_loose_image_needs_a_label_unless_predicting(tmp_path):
    touch(tmp_path, "cat/a.png", "loose.png")
    with pytest.raises(ValueError, match=r"loose\.png lies in no class folder"):
        listed(tmp_path)
    assert ("loose.png", "") in listed(tmp_path, labels="optional")


def test_a_class_behind_a_broken_link_is_not_lost_silently(tmp_path):
    (tmp_path / "dog").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match="link to nothing"):
        listed(tmp_path)
