import io

import datasets
import pytest

from hf_gpt1_lstm.data.columns import ReadOptions
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.errors import InputError

EXPECTED = {"tokens": [["Ada", "#wins"], ["#", "007"]], "tags": [["B-PER", "O"], ["O", "B-MISC"]]}
CONLLU = "\n".join(
    [
        "# text = Don't go",
        "1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_",
        "1\tDo\tdo\tAUX\tVB\t_\t3\taux\t_\t_",
        "2\tn't\tnot\tPART\tRB\t_\t3\tadvmod\t_\t_",
        "2.1\tyou\tyou\tPRON\tPRP\t_\t_\t_\t3:nsubj\t_",
        "3\tgo on\tgo\tVERB\tVB\t_\t0\troot\t_\t_",
        "",
    ]
)


@pytest.fixture
def read(tmp_path):
    def run(name, text, with_tags=True, known_tags=(), **options):
        (tmp_path / name).write_bytes(text.encode())
        return read_sentences(
            tmp_path / name, ReadOptions(**options), with_tags=with_tags, known_tags=known_tags
        ).values

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "Ada\tB-PER\n#wins\tO\n\n#\tO\n007\tB-MISC\n"),
        ("a.annotated", "\ufeffAda\tB-PER\r\n#wins\tO\r\n\t\r\n\r\n#\tO\r\n007\tB-MISC \r\n\r\n"),
        ("a.txt", "-DOCSTART- -X- O\n\n# id = 1\nAda NNP B-PER\n#wins VBZ O\n\n#  SYM O\n007 CD B-MISC"),
        ("a.txt", "B-PER Ada\nO #wins\n\nO #\nB-MISC 007\n"),
        ("a.iob2", "#\turl\n1\tAda\tB-PER\t-\n2\t#wins\tO\t-\n1\t#\tO\t-\n2\t007\tB-MISC\t-\n"),
        ("a.conllup", "# global.columns = ID NER FORM\n1\tB-PER\tAda\n2\tO\t#wins\n\n1\tO\t#\n2\tB-MISC\t007\n"),
        ("a.tsv", "Tag\tWord\nB-PER\tAda\nO\t#wins\n\nO\t#\nB-MISC\t007\n"),
        ("a.tsv", 'tokens\ttags\n["Ada", "#wins"]\t["B-PER", "O"]\n["#", "007"]\t["O", "B-MISC"]\n'),
        (
            "a.jsonl",
            '{"tokens": ["Ada", "#wins"], "tags": ["B-PER", "O"]}\n{"tokens": ["#", "007"], "tags": ["O", "B-MISC"]}',
        ),
    ],
)
def test_conll_layouts_give_equal_sentences(read, name, text):
    assert read(name, text) == EXPECTED
    assert read(name, text, with_tags=False, known_tags=["O", "B-PER", "B-MISC"]) == {"tokens": EXPECTED["tokens"]}


def test_conllu_gives_upos_without_ranges_and_empty_nodes(read):
    assert read("a.conllu", CONLLU) == {"tokens": [["Do", "n't", "go on"]], "tags": [["AUX", "PART", "VERB"]]}
    assert read("a.txt", CONLLU, columns={"tags": "xpos"})["tags"] == [["VB", "RB", "VB"]]
    assert read("a.conllu", CONLLU, saved_columns={"tags": ["5"]})["tags"] == [["VB", "RB", "VB"]]


def test_tag_column_follows_override_and_saved_position(read):
    for options in ({"columns": {"tags": "2"}}, {"saved_columns": {"tags": ["2"]}}):
        assert read("a.txt", "Ada NNP B-PER\n", **options)["tags"] == [["NNP"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ada wins\n\nso do we\n", [["Ada", "wins"], [], ["so", "do", "we"]]),
        ("a b\nc d\n\ne\tf\n", [["a", "b"], ["c", "d"], [], ["e", "f"]]),
    ],
)
def test_plain_text_has_one_sentence_per_line(read, text, expected):
    assert read("a.txt", text, with_tags=False)["tokens"] == expected


def test_class_ids_become_their_names():
    data = datasets.Dataset.from_dict({"tokens": [["Ada", "wins"]], "ner_tags": [[1, 0]]})
    data = data.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=["O", "B-PER"])))
    rows = read_sentences(data, with_tags=True)
    assert (rows.values["tags"], rows.label_names) == ([["B-PER", "O"]], ["O", "B-PER"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "a\tO\nb\nc\tO\n", "line 2 has 1 field"),
        ("a.conll", "a\nb\n", "has no tags"),
        pytest.param("a.conll", "a\tO\n" * 30, "no blank lines", id="one-block"),
        ("a.conll", "".join(f"NOUN\t{word}\n\n" for word in "abcdef"), "columns of .* are ambiguous"),
        ("a.conll", "\n", "no sentences"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "2 words and 1 tag\\."),
    ],
)
def test_invalid_conll_error_names_location(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


@pytest.mark.parametrize("text", ['{"tokens": ["a", "b"]}\n', "a\tO\nb\tO\n", "a b\n"])
def test_standard_input_may_hold_any_layout(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert read_sentences("-", with_tags=False).values == {"tokens": [["a", "b"]]}


def test_numeric_tags_are_normalized_and_words_are_not():
    rows = read_sentences([{"tokens": ["1.0", "1", "007"], "tags": [1.0, " 1", "007"]}], with_tags=True)
    assert rows.values == {"tokens": [["1.0", "1", "007"]], "tags": [["1", "1", "007"]]}
