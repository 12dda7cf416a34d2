"""More like this, search by meaning, clusters and subsets, each beside the library's own answer."""

import numpy as np
import pytest
from fixtures import photo_lake
from model_fixtures import tiny_clip
from selenium.webdriver import Keys
from view.client import TOGETHER, run_copied, viewing

import packlake
from packlake._lake.browse.query import Query

pytestmark = TOGETHER
VECTORS = np.eye(3, 64)[np.arange(24) % 3] + np.random.default_rng(0).normal(0, 0.05, (24, 64))
EVEN = "n % 2 = 0"


@pytest.fixture(scope="module")
def vectored(tmp_path_factory):
    """24 photos in three clusters. The subset "best" was saved before the captions changed and 023 was deleted."""
    lake = photo_lake(tmp_path_factory.mktemp("vectored"), 24)
    lake.annotate({"key": [f"{n:03}.jpg" for n in range(24)], "embedding": VECTORS.tolist()}, on="key")
    lake.cluster(k=3)
    lake.select("SELECT *, -n AS minus FROM samples ORDER BY n DESC LIMIT 8").save("best")
    lake.annotate(set={"caption": "upper(caption)"})
    lake.delete("n = 23")
    with viewing(lake) as client:
        client.lake = lake
        yield client


def numbers(ids):
    return [int(one[-7:-4]) for one in ids]


def nearest(to, among):
    units = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    return sorted(among, key=lambda n: -units[n] @ units[to])


def shown(client, **fields):
    """The numbers of a view's samples, which its Python and its SQL must select too."""
    answer = client.json("/page", **fields)
    ids = [one["id"] for one in answer["samples"]]
    assert run_copied(answer["python"])["id"].to_list() == ids
    version = fields.pop("version", client.version)
    sql = client.server.viewer.listing(version, Query(**fields), lambda: False).sql(client.lake._snapshot.schema)
    assert packlake.open(client.lake._storage.root, version=version).select(sql).to_polars()["id"].to_list() == ids
    return numbers(ids)


def test_similar_samples_are_found_among_the_rows_in_view(vectored):
    like = {"like": "photos/004.jpg", "like_by": "embedding"}
    assert shown(vectored, **like) == nearest(4, range(23))
    assert shown(vectored, **like, sql=EVEN, search="short 1") == nearest(4, range(10, 20, 2))
    assert shown(vectored, **like, subset="best", version=3) == nearest(4, range(16, 24))
    assert "no column of vectors" in vectored.error("/page", like="photos/004.jpg", like_by="n")
    assert "has no sample" in vectored.error("/page", like="gone", like_by="embedding")


def test_the_search_goes_on_once_its_sample_is_deleted(vectored):
    like = {"like": "photos/023.jpg", "like_by": "embedding"}
    assert shown(vectored, **like, version=3) == nearest(23, range(24))
    assert shown(vectored, **like) == nearest(23, range(23))


def test_a_subset_is_shown_as_training_gets_it(vectored):
    own = {"subset": "best", "version": 3}
    assert shown(vectored, **own) == list(range(23, 15, -1))
    assert shown(vectored, **own, sql="minus < -20") == [23, 22, 21]
    assert shown(vectored, **own, sql=EVEN, sort="n") == [16, 18, 20, 22]
    first = vectored.samples(**own)[0]
    assert (first["caption"], first["computed"]) == ("short 23", [["minus", "-23"]])
    assert {sum(one["counts"]) for one in vectored.json("/histograms", **own)["histograms"]} == {8}
    table = vectored.json("/page", **own, sql="SELECT count(*) FROM samples", search="2")
    assert table["rows"] == [["4"]] and run_copied(table["python"]).item() == 4
    assert shown(vectored, subset="best") == list(range(16, 23))
    assert 'Did you mean "best"' in vectored.error("/page", subset="bets")


def test_clusters_lead_to_their_samples_and_those_to_similar_ones(page, vectored):
    page.client, lake = vectored, vectored.lake
    page.open(sql="n > 0")
    page.click("#clusters button")
    ranked = lake.sql(
        "SELECT cluster, list(id ORDER BY cluster_similarity DESC) FROM samples WHERE n > 0 GROUP BY 1 ORDER BY 1"
    )
    assert page.each(".cluster") == [f"cluster {n}{len(ids)} samples ›" for n, ids in ranked.rows()]
    assert page.ids() == [one for _, ids in ranked.rows() for one in ids[:6]]
    page.all(".cluster")[1].click()
    page.settle()
    assert page.ids() == ranked.row(1)[1] and page.each("#chips span") == ["cluster is 1"]
    page.click("#chips button")
    page.press(Keys.RIGHT)
    (first, *_) = numbers(page.ids())
    page.press("m")
    assert numbers(page.ids()) == nearest(first, range(1, 23)) and page.each(".badge.upper")[0] == "1.0000"
    page.press(Keys.RIGHT, Keys.RIGHT, Keys.ENTER)
    page.click(".more-like button")
    assert numbers(page.ids()) == nearest(nearest(first, range(1, 23))[1], range(1, 23))


def test_a_subset_opens_at_its_version(chromium_page, vectored):
    page = chromium_page
    page.client = vectored
    page.open()
    page.click("#version option[value='subset:best']")
    assert (
        page.each(".tile p")[:2] == ["short 23", "short 22"] and "as they were in version 3" in page.one("#notice").text
    )
    page.one("#notice button").click()
    page.until("document.querySelectorAll('.tile').length === 7")
    assert page.each(".tile p")[0] == "SHORT 16" and "Training on the subset reads" in page.one("#notice").text


def test_pictures_are_searched_by_text(chromium_page, tmp_path):
    pytest.importorskip("transformers")
    page, lake = chromium_page, photo_lake(tmp_path, 6)
    lake.embed(tiny_clip(tmp_path / "model"))
    with viewing(lake) as page.client:
        page.open(sql="n > 0")
        page.click("#search-by option[value=embedding]")
        page.press(Keys.ESCAPE)
        page.one("#search").send_keys("a red bus", Keys.ENTER)
        page.settle()
        expected = lake.similar("a red bus", where="n > 0").to_polars()["id"].to_list()
        page.click("#copy")
        page.until("document.querySelector('#python[open]')")
        assert page.ids() == expected == run_copied(page.each("#python pre")[0])["id"].to_list() and len(expected) == 5


def test_similar_samples_can_be_rejected_and_saved(chromium_page, tmp_path):
    page, lake = chromium_page, photo_lake(tmp_path, 6)
    lake.annotate({"key": [f"{n:03}.jpg" for n in range(6)], "embedding": VECTORS[:6].tolist()}, on="key")
    with viewing(lake, edit=True) as page.client:
        page.open(like="photos/004.jpg", like_by="embedding")
        page.until("!document.querySelector('#toolbar .saved').hidden")
        page.press(Keys.RIGHT, "xr")
        page.until("document.querySelectorAll('.tile').length === 5")
        page.settle()
        page.press("n")
        page.until("document.activeElement.matches('dialog input')")
        page.press("close", Keys.ENTER)
        page.until("!document.querySelector('dialog[open]')")
        assert numbers(page.ids()) == numbers(lake.subset("close").to_polars()["id"]) == nearest(4, [0, 1, 2, 3, 5])
