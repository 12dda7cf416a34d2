"""Parquet and zips that are read where they lie. The bytes that went into a file are the reference."""

import io
import shutil
import zipfile

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fixtures import AWKWARD, ROOT, encoded, lake_of, write
from hypothesis import given, settings
from hypothesis import strategies as st
from layout_fixtures import blob, jpeg, png, reasons, take
from linked_fixtures import PICTURES, TABLE, assert_holds, contents, formats, is_copied, packs_of, parquet
from PIL import Image

import packlake
from packlake._ingest.find.files import File
from packlake._ingest.link.parquet import RowGroupLinks
from packlake._lake.local.filesystem import DISK
from packlake._lake.store.byte_ranges import ByteRange, cut_from_span, stored_byte_range
from packlake._lake.store.compressed import _varint

ENCODINGS = ("PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY")
CODECS = ("none", "snappy", "zstd", "gzip", "brotli", "lz4")


def read_back(path, field):
    """What each link to a file's values reads, or None where there is no link; and those values, by pyarrow."""
    file, reader, whole = File.at(DISK, str(path)), pq.ParquetFile(path), path.read_bytes()
    found, values = [], []
    for number in range(reader.num_row_groups):
        links, column = RowGroupLinks(file, reader.metadata, number), reader.read_row_group(number)[field]
        for value in column.to_pylist():
            for entry in value if isinstance(value, list) else [value]:
                if data := entry["bytes"] if isinstance(entry, dict) else entry:
                    link = links.find(field, data)
                    found.append(
                        link and cut_from_span(whole, ByteRange("", 0, len(whole)), [ByteRange(*link, len(data))])[0]
                    )
                    values.append(data)
    return found, values


@st.composite
def values(draw):
    """Noise, repetitive bytes that Snappy refers back to, and lengths around its 64 KiB."""
    random = np.random.default_rng(draw(st.integers(0, 5)))
    length = draw(st.sampled_from([0, 1, 70, 3000, 65_528, 65_532, 65_536, 140_000]))
    return random.bytes(length) if draw(st.booleans()) else (random.bytes(997) * 150)[:length][::-1]


@settings(max_examples=80)
@given(
    st.lists(st.none() | values(), min_size=1, max_size=7),
    st.sampled_from(["flat", "required", "struct", "list"]),
    st.sampled_from(("snappy", "snappy", *CODECS)),
    st.sampled_from([None, *ENCODINGS]),
    st.sampled_from(["1.0", "2.0"]),
    st.integers(1, 7),
    st.booleans(),
)
def test_every_value_of_pyarrow_is_linked(tmp_path_factory, cells, shape, codec, encoding, version, rows, small_pages):
    column, leaf = {
        "flat": (pa.array(cells, pa.binary()), "v"),
        "required": (pa.array([cell or b"" for cell in cells], pa.large_binary()), "v"),
        "struct": (pa.array([{"bytes": b"x", "path": None}] + [{"bytes": c} if c else None for c in cells]), "v.bytes"),
        "list": (pa.array([cells, [], None, cells[::-1]], pa.list_(pa.binary())), "v.list.element"),
    }[shape]
    options = {"use_dictionary": False, "column_encoding": {leaf: encoding}} if encoding else {}
    options |= {"write_batch_size": 2, "data_page_size": 1, "dictionary_pagesize_limit": 4000} if small_pages else {}
    path = tmp_path_factory.getbasetemp() / "any.parquet"
    table = pa.table([column], schema=pa.schema([pa.field("v", column.type, shape != "required")]))
    pq.write_table(table, path, rows, compression=codec, compression_level=None, data_page_version=version, **options)
    found, expected = read_back(path, "v")
    if encoding == "DELTA_BYTE_ARRAY":  # a value that is mostly its neighbour's is copied
        expected = [data if link else None for link, data in zip(found, expected, strict=True)]
    assert found == expected


def test_many_values_in_the_delta_encodings(tmp_path):
    random = np.random.default_rng(0)
    cells = [b"head" * random.integers(40) + random.bytes(random.integers(8, 500)) for _ in range(700)]
    for encoding in ENCODINGS[1:]:
        data = parquet(pa.table({"v": cells}), use_dictionary=False, column_encoding=encoding, compression="none")
        assert read_back(write(tmp_path, {"a": data}) / "a", "v") == (cells, cells)


def written_by_others(folder):
    folder.mkdir()
    for codec in ("uncompressed", "snappy", "zstd"):
        polars.from_arrow(TABLE).write_parquet(folder / f"polars-{codec}.parquet", compression=codec)
        for version in ("v1", "v2"):
            options = f"COMPRESSION {codec}, PARQUET_VERSION {version}"
            duckdb.connect().execute(
                f"COPY (FROM \"TABLE\") TO '{folder}/duckdb-{codec}-{version}.parquet' ({options})"
            )
    return sorted(folder.iterdir())


def test_files_of_duckdb_and_polars(tmp_path):
    for path in written_by_others(tmp_path / "in"):
        assert read_back(path, "image") == (PICTURES, PICTURES), path.name


def test_files_of_spark(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/spark", tmp_path / "in")
    lake, report = take(tmp_path, sorted(folder.glob("*.parquet")), link=True)
    copied = set()
    for key, shard, media, mask in lake.sql("SELECT key, shard, media, mask FROM samples").rows():
        row = pq.read_table(folder / shard).to_pylist()[int(key[-6:])]
        assert blob(lake, media) == row["image"]["bytes"] and (mask and blob(lake, mask)) == row["mask"]
        copied |= {shard} if is_copied(media) or (mask and is_copied(mask)) else set()
    assert (report.added, copied) == (5 * 6, {"v1-lz4.parquet"})


def test_real_files_of_hugging_face_and_img2dataset(tmp_path, data_dir):
    for name in ("hf_parquet", "img2dataset/parquet"):
        linked, _ = take(tmp_path / name / "linked", data_dir / "layouts" / name, link=True)
        copied, _ = take(tmp_path / name / "copied", data_dir / "layouts" / name)
        sql = "SELECT * EXCLUDE (media), media.checksum FROM samples ORDER BY id"
        assert linked.sql(sql).equals(copied.sql(sql)) and not linked.verify().damaged and not packs_of(linked)


def test_a_snappy_stream_that_refers_back_across_fragments(tmp_path):
    """No usual compressor writes one, so the first bytes of a page's second fragment are made a copy by hand."""
    noise = np.random.default_rng(0).bytes(65_532 + 3000)
    cells = [noise[:65_532], noise[:64] + noise[65_532:]]
    page = b"".join(len(cell).to_bytes(4, "little") + cell for cell in cells)
    schema = pa.schema([pa.field("v", pa.binary(), nullable=False)])
    data = parquet(pa.table([cells], schema=schema), use_dictionary=False, data_page_version="1.0")
    stream = pa.compress(page, "snappy", asbytes=True)

    def literal(text, count_bytes):
        return bytes([59 + count_bytes << 2]) + (len(text) - 1).to_bytes(count_bytes, "little") + text

    def crafted(copied):
        copy = bytes([copied - 1 << 2 | 3]) + (65_536).to_bytes(4, "little")
        parts = literal(page[:65_536], 2), literal(page[65_536:65_540], 1), copy, literal(page[65_540 + copied :], 2)
        return _varint(len(page)) + b"".join(parts)

    (other,) = [one for one in map(crafted, range(1, 65)) if len(one) == len(stream)]
    assert stream in data
    assert read_back(write(tmp_path, {"a": data.replace(stream, other)}) / "a", "v") == (cells, cells)


@pytest.mark.parametrize("codec", ["none", "snappy"])
def test_a_damaged_file_gets_no_wrong_link(tmp_path, codec):
    cells = [jpeg(n)[:300] + bytes([n]) * 40 for n in range(4)]
    data = parquet(pa.table({"v": cells}), compression=codec, write_statistics=False, use_dictionary=False)
    footer, path = pq.read_metadata(io.BytesIO(data)), tmp_path / "a"
    for at in range(4, 120):
        path.write_bytes(damaged := data[:at] + bytes([data[at] ^ 0x5A]) + data[at + 1 :])
        links = RowGroupLinks(File.at(DISK, str(path)), footer, 0)
        for cell in cells:
            link = links.find("v", cell)
            assert not link or cut_from_span(
                damaged, ByteRange("", 0, len(damaged)), [ByteRange(*link, len(cell))]
            ) == [cell]


@pytest.mark.parametrize(("codec", "most"), [("none", 1), ("snappy", 2.2)])
def test_a_sample_is_one_small_read(tmp_path, codec, most):
    noise = (np.random.default_rng(n).integers(0, 256, (200, 200, 3), np.uint8) for n in range(10))
    pictures = [encoded(Image.fromarray(levels), "png", compress_level=1) for levels in noise]
    lake, report = lake_of(
        tmp_path,
        {"a.parquet": parquet(pa.table({"image": pictures, "caption": ["noise"] * 10}), compression=codec)},
        link=True,
    )
    media = lake.sql("SELECT media FROM samples")["media"]
    stored = sum(stored_byte_range(ByteRange(one["pack"], one["offset"], one["size"])).size for one in media)
    assert stored <= most * sum(map(len, pictures)) and not report.notes and not packs_of(lake)
    assert formats(lake) == ("11" if codec == "none" else "22")
    loader = packlake.Loader(packlake.Dataset(lake.select(), batch_size=5, size=16))
    assert len(list(loader)) == 2 and loader.stats()["bytes_read"] == stored


def test_whole_pages_are_reported_with_their_cost(tmp_path, cli):
    write(tmp_path / "in", {"a.parquet": (data := parquet(compression="zstd", write_statistics=False))})
    page = pq.read_metadata(io.BytesIO(data)).row_group(0).column(0).total_compressed_size
    for flags in (["--dry-run"], []):
        said = " ".join(cli("ingest", tmp_path / "lake", tmp_path / "in/a.parquet", "--link", *flags).output.split())
        assert "6 linked blobs in zstd pages" in said and "A copy would read only its own" in said
        assert float(said.partition(" times")[0].split()[-1]) == pytest.approx(
            6 * page / len(b"".join(PICTURES)), rel=0.1
        )
    assert_holds(packlake.open(tmp_path / "lake"))
    assert "media in 1 linked file" in " ".join(cli("info", tmp_path / "lake").output.split())


def test_batches_equal_those_of_a_copy(tmp_path):
    video = (AWKWARD / "videos/bt709.mp4").read_bytes()
    rows = [{"media": jpeg(n), "mask": png(n), "refs": [png(n + 1), png(n + 2)], "text": f"row {n}"} for n in range(5)]
    table = pa.Table.from_pylist([*rows, {"media": video, "text": "a clip"}])
    folder = write(tmp_path / "in", {f"{codec}.parquet": parquet(table, compression=codec) for codec in CODECS[:3]})
    (linked, report), (copied, _) = take(tmp_path / "a", folder, link=True), take(tmp_path / "b", folder)
    assert any(note.startswith("2 linked videos in compressed data") for note in report.notes)

    def batches(lake, where, **options):
        dataset = packlake.Dataset(lake.select(where), batch_size=3, size=16, crop="random", **options)
        return contents(dataset)

    for where, options in (("kind = 'image'", {"columns": ["mask"]}), ("kind = 'video'", {"clips": packlake.Clips(3)})):
        assert batches(linked, where, **options) == batches(copied, where, **options) != []
    assert [blob(linked, one) for one in linked.sql("FROM samples WHERE key = 'zstd/000001'")["refs"][0]] == rows[1][
        "refs"
    ]


def zipped(members, method, **options):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            with archive.open(name, "w", **options) as member:
                member.write(data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("method", "expected"), [(zipfile.ZIP_STORED, "11"), (zipfile.ZIP_DEFLATED, "22"), (zipfile.ZIP_BZIP2, "11")]
)
def test_zip_members(tmp_path, method, expected):
    members = {"é/0.jpg": jpeg(0), "é/0.txt": b"a caption", "é/0.mask.png": png(0), "1.png": png(1)}
    files = {"a.zip": zipped(members, method), "b.zip": zipped({"2.jpg": jpeg(2)}, method, force_zip64=True)}
    lake, report = lake_of(tmp_path, files, link=True)
    assert [lake.read(f"in/{key}") for key in ("é/0", "1", "2")] == [jpeg(0), png(1), jpeg(2)]
    assert blob(lake, lake.sql("FROM samples WHERE key = 'é/0'")["mask"][0]) == png(0) and formats(lake) == expected
    assert bool(packs_of(lake)) == ("copied in spite" in str(report.notes)) == (method == zipfile.ZIP_BZIP2)
    assert lake_of(tmp_path, {}, link=True)[1].unchanged == 3


def test_a_manifest_links_into_the_zip_beside_it(tmp_path):
    files = {"images.zip": zipped({"images/a.jpg": jpeg(0)}, zipfile.ZIP_DEFLATED), "list.csv": "path\nimages/a.jpg\n"}
    lake, _ = take(tmp_path, write(tmp_path / "in", files) / "list.csv", link=True)
    assert lake.read("list/images/a.jpg") == jpeg(0) and not packs_of(lake)


def test_what_cannot_be_linked_is_copied_or_rejected(tmp_path):
    fixed = pa.table({"image": pa.array([jpeg(0)], pa.binary(len(jpeg(0)))), "other": [b"?"]})
    files = {"fixed.parquet": parquet(fixed), "a::b/c.parquet": parquet(), "cut.parquet": parquet()[:-20]}
    lake, report = lake_of(tmp_path, files, link=True)
    assert report.added == 7 and "cut.parquet" in reasons(report) and "copied in spite" in str(report.notes)
    shutil.rmtree(tmp_path / "in")
    assert not lake.verify().damaged and formats(lake) == "11"


@pytest.mark.parametrize("link", [False, True])
def test_a_null_among_pictures_is_passed_over(tmp_path, link):
    lists = [[png(1), None, png(2)], [None], [png(3)]]
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"image": [jpeg(n) for n in range(3)], "refs": lists}), tmp_path / "in/a.parquet")
    lake, report = take(tmp_path, tmp_path / "in", link=link)
    stored = lake.sql("SELECT refs FROM samples ORDER BY id")["refs"].to_list()
    assert [[blob(lake, one) for one in refs or ()] for refs in stored] == [[png(1), png(2)], [], [png(3)]]
    assert any("empty places" in note for note in report.notes)
