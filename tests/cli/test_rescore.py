import json
from pathlib import Path

TABLE = "id,text,score,reference\na,GREAT WAS SOUP THE,-1,THE SOUP WAS GREAT\na,THE SOUP WAS GREAT,-2,\n"


def test_rescore_prints_only_records_and_protects_inputs(run_command, trained):
    for name in "test.csv", "dev.csv":
        Path(name).write_text(TABLE)
    command = "rescore", trained("lm"), "test.csv", "--tuning-data", "dev.csv"
    assert run_command(*command) == (0, "a THE SOUP WAS GREAT\n")
    assert json.loads(run_command(*command, "--json")[1]).items() >= {"id": "a", "text": "THE SOUP WAS GREAT"}.items()

    for _ in range(2):  # its own output is replaced
        metrics = json.loads(run_command(*command, "--output", "best.csv", "--json")[1])
    assert (metrics["wer_before"], metrics["wer_after"]) == (100, 0)
    assert Path("best.csv").read_text().splitlines()[1].startswith("a,THE SOUP WAS GREAT,2,")
    for name in "test.csv", "dev.csv":
        assert "is the input" in run_command(*command, "--output", name, "--overwrite")[0]
        assert Path(name).read_text() == TABLE
