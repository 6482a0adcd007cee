import gzip
import json
import shutil

import datasets
import pytest
from PIL import Image

from hf_gpt1_lstm.data.columns import ReadOptions
from hf_gpt1_lstm.data.readers.captions import read_captioned_images, read_images
from hf_gpt1_lstm.errors import InputError

RED, BLUE = (255, 0, 0), (0, 0, 255)
EXPECTED = {RED: ["Red, very", '"Red" again'], BLUE: ["[Blue] one"]}
CSV = 'image,caption\na.png,"Red, very"\nb.png,[Blue] one\na.png,"""Red"" again"\n'
FLICKR = 'a.png#0\tRed, very\na.png#1\t"Red" again\nb.png#0\t[Blue] one\n'
ROWS = [{"file_name": "a.png", "text": EXPECTED[RED]}, {"file_name": "b.png", "text": "[Blue] one"}]
COCO = {
    "info": {},
    "licenses": [{"id": 1}],
    "images": [{"id": 7, "file_name": "a.png"}, {"id": 3, "file_name": "b.png"}],
    "annotations": [
        {"image_id": key, "caption": text} for key, text in [(7, "Red, very\n"), (3, "[Blue] one"), (7, '"Red" again')]
    ],
}


def save_images(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name, color in (("a.png", RED), ("b.png", BLUE)):
        Image.new("RGB", (4, 4), color).save(directory / name)
    return directory


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


def read_captions_by_color(data, **options):
    actual = read_captioned_images(data, ReadOptions(**options))
    return {p.read().getpixel((0, 0)): texts for p, texts in zip(actual.images, actual.captions, strict=True)}


@pytest.mark.parametrize("images", [".", "Images"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("captions.csv", CSV),
        ("captions.txt", CSV),
        ("captions.tsv", FLICKR.replace("#0", "").replace("#1", "")),
        ("captions.csv", 'image,caption\na.png,"[\'Red, very\', \'""Red"" again\']"\nb.png,[Blue] one\n'),
        ("captions.csv", 'image,caption_1,caption_2\na.png,"Red, very","""Red"" again"\nb.png,[Blue] one,\n'),
        (
            "results.csv",
            'image_name| comment_number| comment\na.png| 0| Red, very\nb.png| 0| [Blue] one\na.png| 1| "Red" again\n',
        ),
        ("captions.csv", CSV.replace(".png", ".png#0").replace("] one", "]\xa0one")),
        ("metadata.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("Flickr8k.token.txt.gz", FLICKR),
        ("Flickr8k.token.txt", "\ufeff\r\n" + FLICKR.replace("\n", " \r\n\r\n")),
        ("captions.json", json.dumps(COCO, indent=1)),
    ],
)
def test_caption_formats_give_equal_captions(tmp_path, name, content, images):
    save_images(tmp_path / images)
    path = write_file(tmp_path / name, content)
    assert read_captions_by_color(path) == EXPECTED
    assert {image.source.name for image in read_images(path).values["image"]} == {"a.png", "b.png"}


def test_coco_images_are_found_in_sibling_directory(tmp_path):
    save_images(tmp_path / "val2017")
    assert (
        read_captions_by_color(write_file(tmp_path / "annotations/captions_val2017.json", json.dumps(COCO))) == EXPECTED
    )


def test_split_list_reads_adjacent_caption_file(tmp_path):
    save_images(tmp_path / "Flicker8k_Dataset")
    split = write_file(tmp_path / "text/Flickr_8k.devImages.txt", "b.png\n")
    with pytest.raises(InputError, match="lists images without captions"):
        read_captioned_images(split)
    write_file(tmp_path / "text/Flickr8k.token.txt", FLICKR + "gone.png.1#0\tNot in any split\n")
    write_file(tmp_path / "text/Flickr8k.lemma.token.txt", FLICKR.lower())
    assert read_captions_by_color(split) == {BLUE: EXPECTED[BLUE]}
    assert [image.name for image in read_images(split).values["image"]] == ["b.png"]


def test_image_directory_selects_one_split(tmp_path):
    write_file(save_images(tmp_path / "train") / "metadata.csv", CSV)
    write_file(save_images(tmp_path / "test") / "metadata.csv", "file_name,text\nb.png,Other\n")
    write_file(tmp_path / "notes.txt", "")
    assert read_captions_by_color(tmp_path) == EXPECTED
    assert read_captions_by_color(tmp_path, split="test") == {BLUE: ["Other"]}


def test_image_cells_accept_paths_bytes_and_pil_images(tmp_path):
    paths = sorted(save_images(tmp_path / "images").iterdir())
    texts = list(EXPECTED.values())
    for cells in (paths, [path.read_bytes() for path in paths], [Image.open(path).copy() for path in paths]):
        assert read_captions_by_color(list(zip(cells, texts, strict=True))) == EXPECTED
        assert (
            read_captions_by_color(
                [{"image": cell, "caption": captions} for cell, captions in zip(cells, texts, strict=True)]
            )
            == EXPECTED
        )
        assert len(read_images(cells)) == 2
    for cells in (list(map(str, paths)), [{"bytes": path.read_bytes(), "path": None} for path in paths]):
        dataset = datasets.Dataset.from_dict({"image": cells, "caption": texts}).cast_column("image", datasets.Image())
        dataset.to_parquet(tmp_path / "a.parquet")
        assert read_captions_by_color(dataset) == read_captions_by_color(tmp_path / "a.parquet") == EXPECTED


def test_duplicate_images_merge_and_uncaptioned_images_are_skipped(tmp_path, caplog):
    shutil.copy(save_images(tmp_path / "in") / "a.png", tmp_path / "copy.png")
    table = write_file(tmp_path / "a.csv", "image,caption\nin\\a.png,One\ncopy.png,Two\nin/b.png,\n")
    assert read_captions_by_color(table) == {RED: ["One", "Two"]}
    assert "skipping 1 of 2" in caplog.text


def test_directory_images_are_sorted(tmp_path):
    shutil.copy(save_images(tmp_path) / "a.png", tmp_path / "c.PNG")
    write_file(tmp_path / "._a.png", "")
    write_file(tmp_path / "metadata.csv", CSV)
    assert [image.source.name for image in read_images(tmp_path).values["image"]] == ["a.png", "b.png", "c.PNG"]


def test_ambiguous_image_directory_is_rejected(tmp_path):
    save_images(tmp_path / "train")
    save_images(tmp_path / "test")
    with pytest.raises(InputError, match="in several directories"):
        read_captioned_images(write_file(tmp_path / "a.token", FLICKR))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "gone.png,Gone\n", "line 5: there is no image 'gone.png'"),
        ("a.csv", CSV + "https://example.com/a.png,Far\n", "not fetched"),
        ("a.csv", CSV + ",Nothing\n", "line 5 has a caption but no image"),
        ("a.csv", "image,caption\na.png,\n", "no image with a caption"),
        ("a.csv", "x,y,z\na.png,1,Red\n", "has no column"),
        ("a.token", FLICKR + "b.png#1\tBlue\tchecked\n", "line 4"),
        ("a.token", FLICKR + "b.png Blue\n", "line 4"),
        ("a.json", json.dumps(COCO | {"annotations": [{"image_id": 9, "caption": "x"}]}), "annotation 1"),
        ("a.json", json.dumps(COCO | {"annotations": [{"image_id": 7, "bbox": []}]}), "not a COCO caption file"),
        ("a.json", json.dumps(COCO)[:-9], "not valid JSON"),
    ],
)
def test_invalid_caption_file_error_names_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_captioned_images(write_file(save_images(tmp_path) / name, content))


@pytest.mark.parametrize("directory", ["images", "Flicker8k_Dataset", "tables/other"])
def test_table_does_not_take_a_missing_image_from_another_directory(tmp_path, directory):
    save_images(tmp_path / directory)
    with pytest.raises(InputError, match=f"A file of that name is in .*{directory}"):
        read_captioned_images(write_file(tmp_path / "tables/a.csv", CSV))


def test_dataset_images_are_read_from_a_zip_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", save_images(tmp_path / "in/train").parent)

    def build_rows(*names):
        return [({"bytes": None, "path": f"zip://train/{name}::{archive}"}, name) for name in names]

    assert read_captions_by_color(build_rows("a.png", "b.png")) == {RED: ["a.png"], BLUE: ["b.png"]}
    with pytest.raises(InputError, match=r"item 2: there is no image 'train/c\.png'"):
        read_captioned_images(build_rows("a.png", "c.png"))
