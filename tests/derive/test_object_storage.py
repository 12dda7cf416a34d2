from caches import check_cached, fill
from fixtures import photo_folder
from lake import servers

import packlake
from packlake._lake.store.storage import locate


def test_caches_in_a_bucket(tmp_path, monkeypatch):
    for name, value in servers.quiet_environment().items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    with servers.moto() as port:
        options = servers.options_for(port)
        locate("s3://bucket", options)[0].mkdir("bucket")
        packlake.ingest("s3://bucket/lake", photo_folder(tmp_path / "in", 6), storage_options=options)
        lake = packlake.open("s3://bucket/lake", storage_options=options)
        assert [fill(packlake.Dataset(lake.select(), size=16)).computed for _ in range(2)] == [6, 0]
        lake.delete("n = 2")
        assert lake.compact().cache_entries_dropped == 1 and lake.vacuum(keep_days=0).files
        check_cached(lake.select(), size=16, batch_size=2)
        report = lake.verify()
        assert (report.cache_entries, report.damaged) == (5, [])
