from caches import check_cached, fill
from fixtures import photo_folder

import packlake


def test_caches_in_a_bucket(s3_url, s3_options, tmp_path):
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 6), storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options)
    assert [fill(packlake.Dataset(lake.select(), size=16)).computed for _ in range(2)] == [6, 0]
    lake.delete("n = 2")
    assert lake.compact().cache_entries_dropped == 1 and lake.vacuum(keep_days=0).files
    check_cached(lake.select(), size=16, batch_size=2)
    report = lake.verify()
    assert (report.cache_entries, report.damaged) == (5, [])
