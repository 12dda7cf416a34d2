"""Both clients get the same settings, and secrets reach workers only."""

import copy
import pickle

import pytest
from fixtures import photo_folder, write
from lake import servers

import packlake
from packlake import PacklakeError
from packlake._errors import without_url_secrets
from packlake._lake.remote import secrets
from packlake._lake.store.storage import Storage, locate

PROFILE = f"[default]\naws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"


def test_delta_gets_the_endpoint_that_boto_finds(tmp_path, monkeypatch):
    """No request is made: the options are only looked at."""
    services = "services = ours\ns3 =\n  addressing_style = virtual\n[services ours]\ns3 =\n  endpoint_url = "
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    write(tmp_path, {"config": PROFILE + services + "http://localhost:9\n"})
    found = Storage.at("s3://bucket/lake").delta_options()
    assert found["aws_endpoint_url"] == "http://bucket.localhost:9" and found["aws_allow_http"] == "true"
    assert (found["aws_virtual_hosted_style_request"], found["aws_secret_access_key"]) == ("true", servers.SECRET)
    options = {"config_kwargs": {"s3": {"addressing_style": "path"}}, "region": "eu-west-1"}
    found = Storage.at("s3://bucket/lake", options).delta_options()
    assert (found["aws_endpoint_url"], found["aws_region"]) == ("http://localhost:9", "eu-west-1")
    assert found["aws_virtual_hosted_style_request"] == "false"


def test_delta_is_never_left_to_look_for_credentials(s3_options):
    with pytest.raises(PacklakeError, match="no credentials"):
        Storage.at("s3://bucket/lake", {"endpoint_url": s3_options["endpoint_url"]}).delta_options()


def test_every_request_says_who_pays_and_how_to_encrypt(s3_url, s3_proxy, s3_options, tmp_path):
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "the-key's-name"}
    options = s3_options | {"requester_pays": True, "s3_additional_kwargs": encryption}
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 1), storage_options=options)
    assert {headers["x-amz-request-payer"] for _, _, headers in s3_proxy.headers} == {"requester"}
    puts = {path: headers for method, path, headers in s3_proxy.headers if method == "PUT"}
    assert {headers["x-amz-server-side-encryption-aws-kms-key-id"] for headers in puts.values()} == {"the-key's-name"}
    assert any("_delta_log" in path for path in puts) and any("/packs/" in path for path in puts)
    assert b"the-key's-name" in pickle.dumps(Storage.at(s3_url, options))
    with pytest.raises(PacklakeError, match=r'"ACL".*would not reach'):
        packlake.open(s3_url, storage_options=s3_options | {"s3_additional_kwargs": {"ACL": "private"}})


def test_pickles_hold_no_secret(s3_url, s3_options, tmp_path, monkeypatch):
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 2), storage_options=s3_options)
    lake, photo = packlake.open(s3_url, storage_options=s3_options), (tmp_path / "in/000.jpg").read_bytes()
    table = "".join(f'{name} = "{value}"\n' for name, value in s3_options.items())
    write(tmp_path, {"recipe.toml": f'lake = "{s3_url}"\nsize = 16\n[storage_options]\n{table}'})
    datasets = [packlake.Dataset(lake.select(), size=16), packlake.Dataset.from_config(tmp_path / "recipe.toml")]
    pickled = pickle.dumps([lake, lake.select(), datasets, packlake.Loader(datasets[0])])
    assert servers.SECRET.encode() not in pickled and servers.KEY.encode() not in pickled
    assert pickle.loads(pickled)[0].read("in/000.jpg") == copy.deepcopy(lake).read("in/000.jpg") == photo

    for_worker = secrets.dumps_for_worker(lake)
    monkeypatch.setattr(secrets, "_known_by_ticket", {})  # as in another process
    with pytest.raises(PacklakeError, match="loaded from a pickle"):
        pickle.loads(pickle.dumps(lake)).read("in/000.jpg")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "the-machine's")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "the-machine's")
        assert pickle.loads(pickle.dumps(lake)).read("in/000.jpg") == photo
    assert pickle.loads(for_worker).read("in/000.jpg") == photo


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.jpg?token=abc&b=c, row 2", "https://host/a.jpg, row 2"),
        ('The file "http://host/a?abc" is gone. Why?', 'The file "http://host/a" is gone. Why?'),
        ("Not there: s3://bucket/a@b?X-Amz-Signature=a%2Fb.", "Not there: s3://bucket/a@b."),
        ("Did you mean s3://bucket/a? Or a?b=c", "Did you mean s3://bucket/a? Or a?b=c"),
    ],
)
def test_errors_show_urls_without_secrets(text, shown):
    assert without_url_secrets(text) == str(PacklakeError(text)) == shown


@pytest.mark.parametrize(
    "lines",
    [
        "[storage_options]\nsecret = hunter2/hunter2",
        '[storage_options]\nsecrte: "hunter2"',
        '[storage_options]\nsecret =\n"hunter2"',
        '[storage_options]\n"hunter2"',
        'storage_options = {key = "a", secret = "hunter2}',
        'storage_options = "secret=hunter2"',
        '[[storage_options]]\nsecret = "hunter2"',
        "aws_secret_access_key = hunter2",
        "sql = http://127.0.0.1/a.sql?token=hunter2",
    ],
)
def test_a_mistyped_recipe_quotes_no_secret(tmp_path, lines):
    write(tmp_path, {"recipe.toml": f'lake = "lake"\n{lines}\n'})
    with pytest.raises(PacklakeError, match=r"line \d|storage_options") as caught:
        packlake.Dataset.from_config(tmp_path / "recipe.toml")
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")


def test_the_token_of_other_credentials_is_not_sent(s3_url, s3_proxy, s3_options, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-of-another-account")
    packlake.ingest(s3_url, photo_folder(tmp_path / "in", 1), storage_options=s3_options)
    assert len(packlake.open(s3_url, storage_options=s3_options).select()) == 1
    assert not [path for _, path, headers in s3_proxy.headers if "token-of-another-account" in str(headers)]


def test_the_filesystem_of_web_addresses_keeps_no_token():
    """No request is made."""
    filesystem, _ = locate("http://me:hunter2@127.0.0.1:9/a.jpg?token=hunter2")
    fresh = type(filesystem)(filesystem.client, "http://me:hunter2@127.0.0.1:9/a.jpg?token=hunter2", {})
    assert b"hunter2" not in pickle.dumps(fresh) and pickle.loads(pickle.dumps(fresh)).protocol == filesystem.protocol
