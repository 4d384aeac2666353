"""Keys, answers and credentials as real stores and users have them, against a mock."""

import gzip
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.network import isolated
from tests.support.records import example, frame
from tests.support.stores import MockStore, outcome

KEYS = {
    "AWS_ACCESS_KEY_ID": "fake",
    "AWS_SECRET_ACCESS_KEY": "fake",
    "GOOGLE_BEARER_TOKEN": "fake",
    "AZURE_STORAGE_ACCOUNT_KEY": "ZmFrZQ==",
}
AZURE = "abfss://bucket@account.dfs.core.windows.net"
PACKAGES = ("boto3", "google.auth", "obstore.auth.azure")


def records(*ids):
    return b"".join(frame(example(id=[n])) for n in ids)


@pytest.fixture(scope="module")
def worker():
    pytest.importorskip("obstore")
    with isolated(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def store(worker):
    with MockStore() as running:
        running.objects["d/a.tfrecord"] = records(1, 2)
        yield running


@pytest.fixture
def read(worker, store, tmp_path):
    def read(pattern="d", root="s3://bucket", env=KEYS, **options):
        env = store.env(tmp_path) | env
        return worker.submit(outcome, root, env, file_pattern=pattern, **options).result()

    return read


def authorizations(store):
    return {headers["Authorization"] for _, path, headers in store.requests if "/bucket" in path}


@pytest.mark.parametrize("root", ["s3://bucket", "gs://bucket", AZURE])
def test_markers_of_folders_are_passed_over(store, read, root):
    store.objects |= {"d/": b"placeholder", "d_$folder$": b"folder", "e/": b"", "e_$folder$": b""}
    for pattern in ("d", "d/*", "*", "."):
        assert read(pattern, root) == [1, 2]


def test_a_key_that_cannot_be_listed_matters_only_to_patterns_that_list_it(store, read):
    store.objects = {f"top/{key}": body for key, body in store.objects.items()}
    names = [f"a/{n:02d}" for n in range(20)]
    store.objects |= {"top/a//b": records(9), "/x": b"x"} | {
        f"top/{name}": records(0) for name in names
    }
    for pattern in ("d", "d*/*", "d/a.tfrecord"):
        assert read(pattern, "s3://bucket/top") == [1, 2]
    assert read("t*/d") == [1, 2]
    assert read(names, "s3://bucket/top") == [0] * 20
    for pattern in (".", "a/*"):
        error = read(pattern, "s3://bucket/top")
        assert error["code"] == "invalid_argument" and "the key 'a//b'" in error["message"]
    assert read("a/0*", "s3://bucket/top") == [0] * 10  # which does not want a `b`


@pytest.mark.parametrize("root", ["s3://bucket", "gs://bucket"])
def test_a_side_file_whose_key_holds_two_slashes_is_passed_over(store, read, root):
    store.objects |= {"d//log.txt": b"x", "d/0": records(0), "d/sub/z": records(7)}
    for pattern in ("d", "d/*", "*/*"):
        assert read(pattern, root) == [0, 1, 2, 7]


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (400, "ExpiredToken", "permission_denied"),
        (400, "InvalidRequest", "invalid_argument"),
        (403, "InvalidObjectState", "permission_denied"),
        (409, "BlobArchived", "invalid_argument"),
        (408, "RequestTimeout", "unavailable"),
        (429, "TooManyRequests", "unavailable"),
        (503, "SlowDown", "unavailable"),
    ],
)
@pytest.mark.parametrize("allowed", [1, 2])  # it then fails at HEAD, or at the first read
def test_only_some_statuses_are_outages(store, read, status, code, expected, allowed):
    store.refusal = lambda _: len(store.requests) > allowed and (status, code)
    error = read("d/a.tfrecord", on_error="skip")
    assert error["code"] == expected and "127.0.0.1" not in error["message"]
    assert expected == "unavailable" or f"{status} {code}" in error["message"]


@pytest.mark.parametrize("pattern", ["d", "d/a.tfrecord"])
def test_metadata_that_is_not_ascii_is_no_outage(store, read, pattern):
    store.headers["d/a.tfrecord"] = {"x-amz-meta-author": "Zoë"}
    error = read(pattern, on_error="skip")
    assert (error["code"], error["file"]) == ("invalid_argument", "d/a.tfrecord")
    assert "metadata is not all ASCII" in error["message"]


@pytest.mark.parametrize(("pattern", "ids"), [("d", [1, 2, 3]), ("d/b", [3])])
def test_an_object_that_google_would_inflate(store, read, pattern, ids):
    assert read("d", "gs://bucket") == [1, 2]
    assert not any(headers["Accept-Encoding"] for _, _, headers in store.requests)
    store.objects["d/b"] = gzip.compress(records(3))
    store.headers["d/b"] = {"Content-Encoding": "gzip"}
    assert read(pattern, "gs://bucket") == ids
    assert not any(headers["Accept-Encoding"] for _, path, headers in store.requests if "?" in path)


@pytest.mark.parametrize(
    ("root", "pattern"),
    [
        ("s3a://bucket/d", "s3a://bucket/d/*"),
        ("s3://bucket", "s3a://bucket/d"),
        ("gcs://bucket", "gs://bucket/d"),
        (f"{AZURE}/d", f"{AZURE}/d/a.tfrecord"),
        ("wasbs://bucket@account.blob.core.windows.net", "d"),
    ],
)
def test_other_names_of_the_stores(read, root, pattern):
    assert read(pattern, root) == [1, 2]


def test_a_long_list_of_names_takes_one_listing_for_each_folder(store, read):
    names = [f"{folder}/{n:05d}" for folder in "xy" for n in range(5000)]
    store.objects |= dict.fromkeys(names, b"")
    assert read([*names, "d/a.tfrecord"]) == [1, 2]
    assert sum("delimiter" in path for _, path, _ in store.requests) == 2
    assert len(store.requests) < 20
    assert "'x/typo'" in read([*names, "x/typo"])["message"]


@pytest.mark.parametrize(
    ("root", "advice"),
    [("s3://bucket", "boto3"), ("gs://bucket", "gcloud auth"), (AZURE, "az login")],
)
def test_no_credentials_is_no_outage_and_public_data_needs_none(store, read, root, advice):
    unreachable = {
        name: address.replace(f":{store.server_port}", ":9")
        for name, address in store.env("").items()
        if "METADATA" in name or "MSI" in name
    }
    for env in ({}, unreachable):
        error = read(root=root, env=env)
        assert error["code"] == "permission_denied"
        assert "no credentials" in error["message"] and advice in error["message"]
    variable, value = error["message"].split()[-1].split("=")
    assert read(root=root, env={variable: value}) == [1, 2]
    assert authorizations(store) == {None}


def test_a_login_without_its_package_leaves_the_machine_its_own_identity(store, read):
    env = {"AWS_PROFILE": "work"}
    assert "pip install boto3" in read(env=env, absent=PACKAGES)["message"]
    role = {"AccessKeyId": "of-the-role", "SecretAccessKey": "fake", "Token": "fake"}
    store.pages = {
        "/latest/api/token": b"fake",
        "/latest/meta-data/iam/security-credentials/": b"role",
        "/latest/meta-data/iam/security-credentials/role": json.dumps(
            role | {"Expiration": "2999-01-01T00:00:00Z"}
        ).encode(),
    }
    assert read(env=env, absent=PACKAGES) == [1, 2]
    assert all("of-the-role" in each for each in authorizations(store))


def test_an_aws_profile(store, read, tmp_path):
    pytest.importorskip("boto3")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        "[profile work]\nregion=eu-west-3\naws_access_key_id=of-work\naws_secret_access_key=fake\n"
    )
    for env, region in [({}, "eu-west-3"), ({"AWS_REGION": "us-west-2"}, "us-west-2")]:
        store.requests.clear()
        assert read(env={"AWS_PROFILE": "work"} | env) == [1, 2]
        assert all("of-work/" in each and region in each for each in authorizations(store))
    assert "(typo) could not be found" in read(env={"AWS_PROFILE": "typo"})["message"]


@pytest.fixture
def external_account(store, tmp_path):
    (tmp_path / "subject").write_text("fake")
    account = {
        "type": "external_account",
        "audience": "fake",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{store.url}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    return {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json")}


def test_an_external_account_names_the_package_that_it_needs(read, external_account):
    error = read(root="gs://bucket", env=external_account, absent=PACKAGES)
    assert "no credentials" in error["message"] and "google-auth" in error["message"]


def test_an_external_account(store, read, external_account):
    pytest.importorskip("google.auth")
    assert "the login cannot be used" in read(root="gs://bucket", env=external_account)["message"]
    store.pages["/token"] = b'{"access_token": "exchanged", "expires_in": 3600}'
    assert read(root="gs://bucket", env=external_account) == [1, 2]
    assert authorizations(store) == {"Bearer exchanged"}


@pytest.mark.parametrize("way", ["AZURE_USE_AZURE_CLI", "azure.identity"])
def test_an_azure_login(store, read, tmp_path, way):
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
        "AZURE_OPENAI_API_KEY": "of another service",
    }
    if way == "azure.identity":
        pytest.importorskip(way)
    else:
        env[way] = "true"
    token = {
        "accessToken": "of-az",
        "expiresOn": "2199-01-01 00:00:00.000000",
        "tokenType": "Bearer",
    }
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
    (tmp_path / "az").chmod(0o755)
    (tmp_path / ".azure").mkdir()
    (tmp_path / ".azure/azureProfile.json").write_text("{}")
    assert read(root=AZURE, env=env) == [1, 2]
    assert authorizations(store) == {"Bearer of-az"}


@pytest.mark.parametrize(
    ("root", "env", "message"),
    [
        ("s3://absent", {}, "bucket of ROOT does not exist"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "localhost:9000"}, "AWS_ENDPOINT_URL must be a URL"),
        ("s3://bucket/a//b", {}, "s3://bucket/prefix"),
        ("s3://key@bucket", {}, "s3://bucket/prefix"),
        ("az://container", {}, "Account must be specified"),
        ("hdfs://host/data", {}, "s3://, gs:// or az://"),
    ],
)
def test_a_wrong_root_is_refused_with_its_cause(read, root, env, message):
    assert message in read(root=root, env=KEYS | env)["message"]
