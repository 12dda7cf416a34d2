import csv
import io
import json
import os
import re

from fixtures import AWKWARD, ROOT, column, lake_of, photo_folder, run_python, write

from packlake._cli.commands import FOLDER_OF


def test_exit_codes_of_ingest(cli, tmp_path):
    output = cli("ingest", tmp_path / "lake", AWKWARD / "images").output
    assert "truncated.jpg: the JPEG data is cut off" in output and "14 added" in output and "orphan.txt" in output
    assert "--strict" in cli("ingest", tmp_path / "strict", AWKWARD / "images", "--strict", code=1).stderr
    assert json.loads(cli("info", tmp_path / "strict", "--json").stdout)["samples"] == 14
    assert (
        "Nothing could be read"
        in cli("ingest", tmp_path / "lake", write(tmp_path / "bad", {"a.jpg": ""}), code=1).stderr
    )
    assert "lake comes first" in cli("ingest", tmp_path / "bad", tmp_path / "lake", code=1).stderr


def test_a_file_that_appears_during_an_ingest_is_not_replaced_by_its_listing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "packlake._cli.commands.transfer.ingest.print_report", lambda *_: write(tmp_path, {"r.csv": "mine"})
    )
    cli("ingest", tmp_path / "lake", write(tmp_path / "in", {"a.jpg": 1}), "--rejected", tmp_path / "r.csv", code=1)
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["mine"]


def test_the_report_as_json(cli, tmp_path):
    report = json.loads(cli("ingest", tmp_path / "lake", AWKWARD / "images", "--json").stdout)
    assert report["added"] == 14 and report["rejected"][0].keys() == {"name", "reason"}


def test_query_formats_keep_text_as_text(cli, tmp_path):
    captions = ["=1+1", "[bold]x[/bold] \x1b[31m", 'a, "b"\nc', "'=quoted"]
    files = {f"{n}.jpg": n for n in range(4)} | {f"{n}.json": {"caption": text} for n, text in enumerate(captions)}
    lake, _ = lake_of(tmp_path, files)
    query = ("query", tmp_path / "lake", "SELECT id, caption, -1 AS n, [1, 2] AS pair FROM samples ORDER BY id")
    assert [row["caption"] for row in json.loads(cli(*query, "--format", "json").stdout)] == captions
    assert "[bold]x[/bold] \\x1b[31m" in cli(*query).stdout
    sheet = cli(*query, "--format", "csv", color=True).stdout
    assert list(csv.reader(io.StringIO(sheet)))[1] == ["in/0.jpg", "'=1+1", "-1", "[1, 2]"]
    cli("annotate", tmp_path / "lake", write(tmp_path, {"back.csv": sheet}) / "back.csv")
    assert list(column(lake, "caption").values()) == captions


def test_infinity_comes_back_from_json(cli, tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "c.jpg": 3})
    scores = {"a.jpg": 31.5, "b.jpg": float("inf"), "c.jpg": float("-inf")}
    lake.annotate({"key": list(scores), "psnr": list(scores.values())}, on="key")
    printed = cli("query", tmp_path / "lake", "SELECT id, psnr FROM samples ORDER BY id", "--format", "json").stdout
    assert [row["psnr"] for row in json.loads(printed)] == [31.5, "inf", "-inf"]
    cli("annotate", tmp_path / "lake", write(tmp_path, {"back.json": printed}) / "back.json")
    assert column(lake, "psnr") == scores


def test_query_writes_utf_8_in_any_locale(tmp_path):
    lake_of(tmp_path, {"a.jpg": 1, "a.json": {"caption": "café 猫"}})
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    query = ("query", tmp_path / "lake", "SELECT caption FROM samples", "--format", "csv")
    sheet = run_python("from packlake._cli import run; run()", *query, env=ascii_only, encoding="utf-8")
    assert sheet == "caption\ncafé 猫\n"


def test_sql_that_the_locale_could_not_decode_is_refused(cli, photos):
    assert "UTF-8 locale" in cli("query", photos._storage.root, "caption = 'caf\udcc3\udca9'", code=1).stderr


def test_annotate_query_and_info(cli, tmp_path):
    cli("ingest", tmp_path / "lake", photo_folder(tmp_path / "photos", 3))
    write(
        tmp_path,
        {"s.csv": "key,aesthetic\n001.jpg,6.5\nnope.jpg,1\n", "q.sql": "\ufeffSELECT sum(n) AS s FROM samples;"},
    )
    output = cli("annotate", tmp_path / "lake", tmp_path / "s.csv", "--on", "key").stdout
    assert "nope.jpg" in output and "1 sample matched" in output
    assert "photos/001.jpg" in cli("query", tmp_path / "lake", "aesthetic > 6").stdout
    assert json.loads(cli("query", tmp_path / "lake", tmp_path / "q.sql", "--format", "json").stdout) == [{"s": 3}]
    assert 'Did you mean "aesthetic"' in cli("query", tmp_path / "lake", "asthetic > 6", code=1).stderr
    assert "aesthetic" in cli("info", tmp_path / "lake").stdout
    assert "aesthetic" not in cli("info", tmp_path / "lake", "--version", 1).stdout


def test_commands_that_need_no_tensor_do_not_import_torch(tmp_path):
    script = """
import sys
from packlake._cli import main
lake, *sources = sys.argv[1:]
main(["--help"], standalone_mode=False)
assert not {"numpy", "pyarrow", "duckdb"} & set(sys.modules)
main(["ingest", lake, *sources], standalone_mode=False)
main(["query", lake, "SELECT bucket(width, height, 512) FROM samples"], standalone_mode=False)
main(["info", lake], standalone_mode=False)
main(["shots", lake], standalone_mode=False)
print("torch" in sys.modules)
"""
    assert run_python(script, tmp_path / "lake", AWKWARD / "images", AWKWARD / "videos").endswith("False\n")


def test_a_plain_query_imports_only_what_it_runs(tmp_path):
    lake_of(tmp_path, {"a.jpg": 0})
    script = """
import sys
from packlake._cli import main
main(["query", sys.argv[1], "SELECT count(*) FROM samples"], standalone_mode=False)
print({"fsspec", "asyncio", "filelock", "pyarrow.compute", "pyarrow.parquet", "PIL", "polars"} & set(sys.modules))
"""
    script = "from packlake._cli.process import prepare_process; prepare_process('query')" + script
    assert run_python(script, tmp_path / "lake").endswith("set()\n")


def test_help_lists_every_command_under_the_task_of_its_folder(cli):
    files = (ROOT / "packlake/_cli/commands").glob("*/[a-z]*.py")
    assert {file.stem: file.parent.name for file in files} == FOLDER_OF
    assert re.findall(r"^  (\w+) +[A-Z]", cli("--help").stdout, re.MULTILINE) == list(FOLDER_OF)
    assert "query" in cli("qeury", code=2).stderr


def test_short_commands_go_without_pandas(tmp_path):
    lake_of(tmp_path, {"a.jpg": 0, "b.jpg": 1})
    script = """
import os, sys
from packlake._cli import run
os.chdir(sys.argv[1])
for line in ("annotate lake s.csv --on key", "query lake true", "info lake", "history lake", "diff lake 1",
             "verify lake", "export lake out --to parquet", "delete lake --where n=1 -y",
             "compact lake", "vacuum lake -y"):
    sys.argv[1:] = line.split()
    try:
        run()
    except SystemExit as stop:
        assert not stop.code, line
print("pandas" in sys.modules)
"""
    assert run_python(script, write(tmp_path, {"s.csv": "key,n\na.jpg,1\n"})).endswith("False\n")


def test_slips_and_faults_of_the_system_are_sentences(cli, tmp_path):
    lake_of(tmp_path, {"a.jpg": 0, "a.json": {"score": 1}})
    assert "--drop score" in cli("drop", tmp_path / "lake", "score", code=1).stderr
    assert "ON kind IN" in cli("query", tmp_path / "lake", "SELECT * FROM (PIVOT samples ON kind)", code=1).stderr
    assert (
        "x.csv" in cli("ingest", tmp_path / "lake", tmp_path / "in", "--rejected", tmp_path / "no/x.csv", code=1).stderr
    )
