import os
import socket

import polars as pl
import pyarrow.parquet as pq
import pytest
import torch
from batches import all_ids, plain
from caches import Counting, cached, check_cached, copy_of, embed, encode, fill, texts_in
from fixtures import ROOT, damage, encoded, lake_of, photo_lake, picture, run_python, write
from safetensors.torch import load
from torch.distributed import TCPStore

import packlake
from packlake import Buckets, Captions, Column, Dataset, PacklakeError
from packlake._derive.function import tasks
from packlake._lake.derived.table import list_caches, read_cache
from packlake._lake.store import packs
from packlake._load.caches import required as needs

SMALL = {"size": Buckets(32), "batch_size": 3}


@pytest.fixture
def lake(photos, tmp_path):
    return copy_of(photos, tmp_path)


def entries(lake):
    return {(row["name"], row["revision"]): row["entries"] for row in list_caches(lake._storage)}


def test_a_rerun_computes_only_the_edited_image_and_the_edited_caption(tmp_path):
    lake = photo_lake(tmp_path, 7)
    report = fill(Dataset(lake.select(), **SMALL, remainder="pad"), function=(counting := Counting(encode)))
    assert counting.ids == all_ids(lake.select()) and (report.computed, report.done_before) == (7, 0)
    assert fill(Dataset(lake.select(), **SMALL), "caption").computed == 8
    before = lake.select()
    packlake.ingest(tmp_path / "lake", write(tmp_path / "photos", {"003.jpg": 99, "005.txt": "another"}))
    with pytest.raises(PacklakeError, match=r'lacks 1 of the 7 entries.*"photos/003.jpg".*: media.*derive\(.*"vae"'):
        cached(lake.select(), **SMALL)
    with pytest.raises(PacklakeError, match=r'lacks 1 of the 8 entries.*"photos/005.jpg".*: caption.*on="caption"'):
        cached(lake.select(), "text", **SMALL)
    for on, function, edited in (("pixels", encode, "photos/003.jpg"), ("caption", embed, "photos/005.jpg")):
        fill(Dataset(lake.select(), **SMALL), on, counting := Counting(function))
        assert counting.ids == [edited]
    check_cached(lake.select(), "vae", "text", **SMALL)
    check_cached(before, "vae", "text", **SMALL)


def test_equal_pictures_and_texts_are_computed_once_in_batches_of_the_asked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "_BLOCK", 1)
    monkeypatch.setattr(needs, "_SORTED_AT_ONCE", 5)
    files = {f"{n}.jpg": n % 7 for n in range(16)} | {f"{n}.txt": f"text {n % 2}" for n in range(16)}
    selection = lake_of(tmp_path, files)[0].select()
    dataset = Dataset(selection, **SMALL)
    assert fill(dataset, function=(counting := Counting(encode))).computed == 7
    assert list(map(len, counting.batches)) == [3, 3, 1] and fill(dataset, "caption").computed == 3
    check_cached(selection, "vae", "text", **SMALL)


@pytest.mark.filterwarnings("ignore:Each epoch leaves out")
def test_rows_that_an_epoch_drops_or_rests_are_derived_too(lake):
    dataset = Dataset(lake.select("n < 14").repeat(0.5), size=Buckets(32), batch_size=2, remainder="drop")
    assert fill(dataset).computed == 14


def test_entries_are_plain_safetensors_in_a_plain_delta_table(lake):
    dataset = Dataset(lake.select("n = 4"), size=16)
    fill(dataset)
    (row,) = pl.read_delta(f"{lake._storage.root}/derived/vae").to_dicts()
    (stored,) = pq.read_table(f"{lake._storage.root}/{row['tensors']['pack']}")["media"].to_pylist()
    assert plain(load(stored)) == plain({"latents": encode(next(iter(dataset)))["latents"][0]})
    assert (row["id"], row["revision"], row["fields"]) == ("photos/004.jpg", "v1", '{"latents": "bfloat16"}')


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_an_error_names_the_samples_and_loses_nothing_finished(lake, error):
    def breaking(batch):
        if len(counting.batches) == 7:
            raise error
        return encode(batch)

    dataset = Dataset(lake.select(), size=16, batch_size=3)
    with pytest.raises((PacklakeError, KeyboardInterrupt)) as caught:
        fill(dataset, function=(counting := Counting(breaking)))
    if isinstance(error, RuntimeError):
        assert '"photos/018.jpg", "photos/019.jpg", "photos/020.jpg"' in str(caught.value)
        assert "out of memory" in str(caught.value) and caught.value.__cause__ is error
    report = fill(dataset)
    assert (report.done_before, report.computed) == (18, 22)
    check_cached(lake.select(), size=16, batch_size=3)


def test_it_commits_as_it_goes(lake, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 3000)
    seen = []

    def watching(batch):
        seen.append(sum(read_cache(lake._storage, "vae").files.values()))
        return encode(batch)

    fill(Dataset(lake.select(), size=16, batch_size=4), function=watching)
    assert seen[0] == 0 < seen[-1] < 40 and entries(lake) == {("vae", "v1"): 40}
    check_cached(lake.select(), size=16, batch_size=16)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: {"x": b["pixels"][:1]}, 'returned 1 value as "x", in place of 2'),
        (lambda b: (b["pixels"], b["pixels"]), "returned a tuple"),
        (lambda b: b["pixels"].mean(), "returned a single number"),
        (lambda b: None, "returned None"),
        (lambda b: {"x": b["id"]}, 'no tensor as "x"'),
        (lambda b: {"x": [torch.ones(1), torch.ones(1).long()]}, "float32 and torch.int64"),
        (lambda b: {"x": b["caption"]}, r"batch has no 'caption'.*inputs=\['pixels', 'caption'\]"),
    ],
)
def test_wrong_results_are_refused(lake, function, message):
    with pytest.raises(PacklakeError, match=f'"photos/000.jpg", "photos/001.jpg", the function.*{message}'):
        fill(Dataset(lake.select("n < 2"), size=8, batch_size=2), function=function)
    assert entries(lake) == {}


def test_an_unreadable_sample_gets_no_entry_and_no_stand_in(lake):
    for name in ("photos/001.jpg", "photos/006.jpg"):
        damage(lake._storage.root, name)
    with pytest.warns(UserWarning, match="2 samples could not be read"):
        report = fill(Dataset(lake.select("n < 7"), size=16, batch_size=3), function=(counting := Counting(encode)))
    assert sorted(report.failed) == ["photos/001.jpg", "photos/006.jpg"] and len(counting.ids) == report.computed == 5
    check_cached(lake.select("n < 6 AND n != 1"), size=16, batch_size=3)
    with pytest.raises(PacklakeError, match="lacks 2 of the 7"):
        cached(lake.select("n < 7"), size=16)


def test_a_revision_holds_one_treatment(lake):
    selection, more = lake.select("n < 2"), lake.select("n < 4")
    fill(Dataset(selection, size=16))
    for settings, named in (
        ({"dtype": torch.uint8}, 'dtype="float32"'),
        ({"normalize": None}, r"normalize=\[\[0.5, 0.5, 0.5\], \[0.5, 0.5, 0.5\]\]"),
    ):
        with pytest.raises(PacklakeError, match=f'Revision "v1" of the cache "vae" was made with {named}'):
            fill(Dataset(more, size=16, **settings))
    with pytest.raises(PacklakeError, match=r'made with inputs=\["pixels"\], and this run has inputs=.*"score"'):
        fill(Dataset(more, size=16), inputs=["score"])
    with pytest.raises(PacklakeError, match='on="pixels"'):
        packlake.derive(Dataset(more, size=16), embed, name="vae", revision="v1", on="caption")
    with pytest.raises(PacklakeError, match=r"made with fields=.*bfloat16"):
        fill(Dataset(more, size=16), function=lambda batch: {"latents": batch["pixels"]})
    with pytest.raises(PacklakeError, match="transform"):
        fill(Dataset(more, size=16, transform=lambda sample, rng: sample))
    fill(Dataset(more, size=16, normalize=None), revision="v2")
    assert entries(lake) == {("vae", "v1"): 2, ("vae", "v2"): 4}


@pytest.mark.filterwarnings("ignore:There is no caption")
def test_the_background_and_the_columns_that_the_function_saw_are_in_the_key(tmp_path):
    clear = picture(1).convert("RGBA")
    clear.putalpha(100)
    masks = write(tmp_path / "masks", {"a.png": 5, "b.png": encoded(clear, "png")})
    lake, _ = lake_of(tmp_path, {"a.png": encoded(clear, "png"), "b.jpg": 2}, attach={"mask": masks})
    source = {"size": 16, "columns": {"control": Column("mask")}}

    def encode_both(batch):
        return {"both": batch["pixels"] + batch["control"]}

    fill(Dataset(lake.select(), **source), function=encode_both)
    with pytest.raises(PacklakeError, match=r"lacks 2 of the 2.*samples: background\. "):  # also under a control image
        cached(lake.select(), size=16, background="black")
    fill(Dataset(lake.select(), size=16), revision="alone")
    with pytest.raises(PacklakeError, match=r'lacks 1 of the 2 .*"in/a\.png"'):
        cached(lake.select(), size=16, background="black", derived={"vae": "alone"})
    packlake.ingest(tmp_path / "lake", tmp_path / "in", attach={"mask": write(masks, {"b.png": 7})})
    lake.compact()
    with pytest.raises(PacklakeError, match=r'lacks 1 of the 2 .*"in/b\.jpg".*samples: column "control"\. '):
        cached(lake.select(), size=16)
    assert fill(Dataset(lake.select(), **source), function=encode_both).computed == 1
    for ours, live in zip(cached(lake.select(), size=16), Dataset(lake.select(), **source), strict=True):
        assert plain(ours["vae"]) == plain(encode_both(live))


def test_text_of_varying_length_is_padded_with_a_mask(lake):
    def tokenizer_like(batch):
        lengths = torch.tensor(list(map(len, batch["caption"])))
        mask = torch.arange(lengths.max()) < lengths[:, None]
        return {"states": mask[..., None] * torch.ones(4).half(), "mask": mask, "pooled": lengths.float().numpy()}

    settings = {"captions": Captions(["caption", "caption_long"], dropout=0.3), "media": None}
    source = Dataset(lake.select("n < 12"), **settings)
    fill(source, "caption", tokenizer_like)
    packlake.derive(source, lambda batch: embed(batch)["codes"], name="bare", revision="a", on="caption")
    for batch in Dataset(lake.select("n < 12"), batch_size=4, derived={"text": "v1", "bare": "a"}, **settings):
        expected = tokenizer_like(batch)
        expected |= {"pooled": torch.from_numpy(expected["pooled"]), "states_mask": expected["mask"]}
        assert plain(batch["text"]) == plain(expected)
        assert texts_in({"text": {"codes": batch["bare"], "codes_mask": batch["bare_mask"]}}) == batch["caption"]


def test_a_class_is_instantiated_once_and_only_if_there_is_work(lake, tmp_path):
    made = []

    class Model:
        def __init__(self):
            made.append(self)

        def __call__(self, batch):
            assert not torch.is_grad_enabled()
            return encode(batch)

    both = packlake.mix([lake.select(), photo_lake(tmp_path / "other", 3, first=50).select()])
    assert [fill(Dataset(both, size=8), function=Model).computed for _ in range(2)] == [43, 0] and len(made) == 1


def test_batches_reach_the_device(lake):
    devices = set()

    def note(batch):
        devices.update([batch["pixels"].device.type, batch["geometry"]["left"].device.type])
        return torch.zeros(len(batch["id"]))

    assert fill(Dataset(lake.select("n < 3"), size=8), function=note, device="meta").computed == 3
    assert devices == {"meta"}


def test_the_progress_bar_counts_entries(lake, capsys):
    fill(Dataset(lake.select("n < 5"), size=8, flip=True), progress=True)
    assert "10/10" in capsys.readouterr().err


def test_what_a_vacuum_takes_before_the_commit_is_made_again(lake, monkeypatch):
    monkeypatch.setattr(tasks, "_FIRST_BATCHES", 100)

    def disturbed(batch):
        if len(counting.batches) == 2:
            assert lake.vacuum(keep_days=0).files
        return encode(batch)

    report = fill(Dataset(lake.select("n < 6"), size=8, batch_size=2), function=(counting := Counting(disturbed)))
    assert report.computed == 6 and len(counting.ids) == 12 and not lake.verify().damaged
    check_cached(lake.select("n < 6"), size=8)


def test_ranks_share_the_work_whenever_each_starts(lake):
    counting = Counting(encode)
    reports = [fill(Dataset(lake.select(), rank=rank, world_size=3, **SMALL), function=counting) for rank in range(3)]
    assert counting.ids == all_ids(lake.select()) and all(0 < report.computed < 40 for report in reports)
    check_cached(lake.select(), **SMALL)


RANKS = """
import multiprocessing, os, sys, time, warnings
import torch.distributed as dist
import packlake
from caches import Counting, cached, encode, fill
from packlake._derive.function import rank_barrier

def say(text):
    os.write(1, f"{text}\\n".encode())

def run(rank):
    os.environ["RANK"], lake = str(rank), packlake.open(sys.argv[1])
    for sql in ("n < 9", "n < 10"):  # the second time, one rank has nothing to do
        counting = Counting(lambda batch: time.sleep(0.3 * rank) or encode(batch))
        fill(packlake.Dataset(lake.select(sql), size=8), function=counting)
        cached(lake.select(sql), size=8)
        say(f"computed {len(counting.ids)}")
        if not dist.is_initialized():
            dist.init_process_group("gloo")
    try:
        fill(packlake.Dataset(lake.select(), size=8, batch_size=40), function=lambda batch: rank and encode(batch))
    except packlake.PacklakeError as error:
        say(f"rank {rank}: {error}")
    if rank == 0:
        rank_barrier._PATIENCE_SECONDS = 0.1
        with warnings.catch_warnings(record=True) as caught:
            fill(packlake.Dataset(lake.select("n < 9"), size=8))
        say(caught[0].message)
    dist.barrier()

ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank], daemon=True) for rank in range(2)]
for rank in ranks: rank.start()
for rank in ranks: rank.join(100)
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""


def test_ranks_leave_together_with_and_without_a_process_group(lake):
    """With the store and the variables of torchrun, whose own store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    launcher = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    output = run_python(RANKS, lake._storage.root, env=os.environ | launcher, cwd=ROOT / "tests")
    assert sum(int(line.split()[1]) for line in output.splitlines() if line.startswith("computed")) == 10
    assert "rank 1: derive failed on rank 0" in output and "rank 0: For " in output and "no sign of rank 1" in output


@pytest.mark.parametrize("on", ["pixels", "sample"])
def test_a_tensor_that_cannot_be_copied_names_its_samples(lake, on):
    dataset = Dataset(lake.select("n = 1"), size=8)
    with pytest.raises(PacklakeError, match=r'"photos/001.jpg", the function returned something that cannot be stored'):
        packlake.derive(dataset, lambda batch: batch["pixels"].to("meta"), name="x", revision="1", on=on)


def test_a_default_of_nan_leaves_the_inputs_valid_json(lake):
    fill(Dataset(lake.select("n = 1"), size=8, columns=[Column("score", default=float("nan"))]), inputs=["score"])
    inputs = pl.read_delta(f"{lake._storage.root}/derived/vae")["inputs"]
    assert inputs.str.json_path_match("$.columns.score.default").to_list() == ["nan"]
