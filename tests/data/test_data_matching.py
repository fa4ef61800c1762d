"""A caption that exists reaches its picture, or the run is refused."""

import json

import pyarrow
import pyarrow.parquet
import pytest


def write_rows(photos, rows, name="metadata.jsonl"):
    photos.write(name, "".join(json.dumps({"file_name": file, "text": text}) + "\n" for file, text in rows.items()))


@pytest.mark.parametrize(
    "row",
    [
        *("photos/my cup.png", "C:\\pics\\my cup.png", "/home/me/set/MY CUP.PNG", "../old/my cup.png", "my cup.jpg"),
        *("https://example.com/i/my%20cup.png", "D:\\pics\\my cup", "my\xa0cup.png"),
    ],
)
@pytest.mark.parametrize("picture", ["my cup.png", "inner/my cup.png"])
def test_a_row_finds_its_picture_from_wherever_it_was_written(photos, row, picture):
    photos.add(picture)
    write_rows(photos, {row: "a cup"})
    assert photos.captions() == {picture: "a cup"}


def test_rows_of_one_name_go_by_their_folders(photos):
    photos.add("1.png", "cats/1.png", "dogs/1.png")
    write_rows(photos, {"C:/set/1.png": "top", "C:/set/dogs/1.png": "dog", "C:/set/cats/1.png": "cat"})
    assert photos.captions() == {"1.png": "top", "cats/1.png": "cat", "dogs/1.png": "dog"}


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ({"1.png": "x"}, "the row `1.png` of photos/metadata.jsonl is for photos/cats/1.png or photos/dogs/1.png"),
        ({"a/2.png": "x", "b/2.png": "y"}, "photos/cats/2.png fits the row `a/2.png`"),
        ({"dogs/2.png": "x"}, "names dogs/2.png, which cannot be found, and has no row for photos/cats/1.png"),
        ({"cats/1.png": "x", "cats/two.png": "y"}, "names cats/two.png, which cannot be found"),
    ],
)
def test_a_row_that_fits_no_single_picture_is_named(photos, rows, told):
    photos.add("cats/1.png", "cats/2.png", "dogs/1.png")
    write_rows(photos, rows)
    message = photos.refusal()
    assert told in message
    assert "has a problem" in message


def test_a_row_for_a_validation_picture_is_not_given_to_another(photos):
    photos.add("a.png", "check/a.png")
    write_rows(photos, {"check/a.png": "held out"})
    catalog = photos.catalog(validation={"sources": [{"images": photos.folder / "check"}]})
    assert [example.caption for example in catalog.subjects + catalog.held_out] == ["a dog", "held out"]


@pytest.mark.parametrize(
    ("cell", "caption"),
    [
        ("NaN", "a dog"),
        ("null", "a dog"),
        ("[]", "a dog"),
        ('"nan"', "nan"),
        ('["sks cup", "red", NaN, "on a shelf"]', "sks cup, red, on a shelf"),
        ("\"['sks cup', 'red']\"", "sks cup, red"),
        ('["A cup on a shelf.", "One red cup stands there."]', "A cup on a shelf."),
        ('"", "tags": ["red", "cup"]', "red, cup"),
    ],
)
def test_a_cell_is_read_as_what_it_stands_for(photos, cell, caption):
    photos.add("a.png")
    photos.write("metadata.jsonl", f'{{"file_name": "a.png", "text": {cell}}}')
    assert photos.captions() == {"a.png": caption}


@pytest.mark.parametrize("cell", ['"text": true', '"text": Infinity', '"text": {"en": "a cup"}', '"txet": "a cup"'])
def test_a_cell_that_is_no_caption_is_refused_by_line(photos, cell):
    photos.add("a.png", "b.png")
    photos.write("metadata.jsonl", f'{{"file_name": "a.png", "text": "x"}}\n{{"file_name": "b.png", {cell}}}')
    assert "photos/metadata.jsonl, line 2" in photos.refusal()


ROWS = [{"file_name": "a.png", "text": "one, {two}"}, {"file_name": "b.png", "text": "three"}]
KEYED = {"/data/a.png": {"caption": "one", "tags": "{two}"}, "b": {"tags": "three"}}


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS)},
        {"metadata.jsonl": json.dumps(ROWS, indent=1)},
        {"metadata.jsonl": ",\r".join(map(json.dumps, ROWS))},
        {"metadata.jsonl": "```json\n// my cups\n" + "\n".join(map(json.dumps, ROWS)) + "\n```"},
        {"metadata.json": json.dumps(ROWS)},
        {"tables/train.jsonl": "\n".join(map(json.dumps, ROWS))},
        {"captions.tsv": "image\tcaption\na.png\tone, {two}\nb.png\tthree"},
        {"meta_lat.json": json.dumps(KEYED), "meta_cap.json": json.dumps({"a": {"caption": "uncleaned"}})},
        {"dataset.json": json.dumps({"a.png": "one, {two}", "b.png": "three"})},
        {"../metadata.csv": 'file_name,text\nphotos/a.png,"one, {two}"\nphotos/b.png,three\nother/a.png,no'},
        {"a.json": '{"caption": "one, {two}"}', "b.tags": "three"},
        {"captions/a.txt": "one, {two}", "captions/b.txt": "three"},
        {"a.txt": "one, {two}", "default.txt": "three"},
        {"a.txt": "", "a.caption": "one, {two}", "b.txt": "three"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_captions_are_found_wherever_trainers_keep_them(photos, files):
    photos.add("a.png", "b.png")
    for name, text in files.items():
        photos.write(name, text)
    assert photos.captions() == {"a.png": "one, {two}", "b.png": "three"}


def test_a_parquet_table_gives_captions(photos):
    photos.add("a.png", "b.png")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), photos.path("metadata.parquet"))
    assert photos.captions() == {"a.png": "one, {two}", "b.png": "three"}


def test_a_cropped_face_has_the_caption_of_its_photo(photos):
    photos.add("a_0210_0180_0096_0096.png")
    photos.write("a.txt", "a face")
    assert list(photos.captions().values()) == ["a face"]


def test_files_that_only_look_like_captions_are_not_taken(photos):
    photos.add("a.png", "other/b.png")
    photos.write("other/a.txt", "of a picture that was deleted")
    photos.write("a.png.json", '{"title": "a.png", "description": "Sent from my phone"}')
    photos.write("metadata.json", '{"title": "Holiday", "access": "protected"}')
    photos.write("sizes.csv", "file_name,width\na.png,32\n")
    assert set(photos.captions().values()) == {"a dog"}


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("meta.json", '{"a": {"caption": "a cup"},}', "utf-8"),
        ("a.json", '{"caption": "a cup",}', "utf-8"),
        ("captions.csv", "file_name,text\na.png,café", "cp1252"),
    ],
)
def test_captions_in_a_damaged_file_of_any_name_are_not_passed_over(photos, name, text, encoding):
    photos.add("a.png")
    photos.write(name, text, encoding)
    assert f"photos/{name}" in photos.refusal()


def test_one_broken_object_over_several_lines_is_one_problem(photos):
    photos.add("a.png", "b.png")
    photos.write("metadata.jsonl", json.dumps(ROWS[0], indent=2) + '\n{\n  "file_name": "b.png"\n  "text": "x"\n}\n')
    message = photos.refusal()
    assert "has a problem" in message
    assert "line 5: not a JSON object" in message


def test_the_remedy_suits_a_source_that_ignores_its_captions(photos):
    photos.add("a.png")
    photos.write("a.txt", "a cup")
    message = photos.refusal(source={"captions": False, "prompt": ""})
    assert "remove `captions: false`" in message
    assert "NAME.txt" not in message
