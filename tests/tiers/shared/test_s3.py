"""What goes over the wire, held against the documentation of S3 and of obstore."""

import contextlib
import logging
import threading

import pytest

import kvoffload as kv
from kvoffload.tiers.shared.bucket import RETRIES
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.opening import open_storage
from kvoffload.tiers.shared.storage import SharedError
from tests.tiers import kit
from tests.tiers.encryption.support import NEW, VARIABLE, key_file
from tests.tiers.kit import chain, load, save
from tests.tiers.shared import certificates
from tests.tiers.shared.fleet import WIDE, counts, probe
from tests.tiers.shared.proxy import Proxy, s3_error
from tests.tiers.shared.seaweed import BUCKET, READER, WRITER, s3_environment
from tests.tiers.shared.test_docs import action_of
from tests.tiers.shared.test_storage import doctor, failures

slow = pytest.mark.slow


def failing(proxy, method, times, answer):
    """The first requests of this kind for a pack get this answer."""
    proxy.requests.clear()
    proxy.intercept = lambda request: answer if request in proxy.packs(method)[:times] else None


@slow
def test_requests_per_miss_hit_and_save(proxied, proxy):
    prompt = chain((1, 600))  # three packs
    writer, reader = proxied.node(), proxied.node()
    assert reader.lookup(prompt) == 0
    assert len(proxy.packs("GET")) == 1
    assert save(writer, prompt)
    assert [request.headers["if-none-match"] for request in proxy.packs("PUT")] == ["*"] * 3
    proxy.requests.clear()
    assert (probe(reader, prompt), probe(reader, prompt), load(reader, prompt)) == (600, 600, 600)
    assert len(proxy.packs("GET")) in (6, 9)  # the second probe asks again only if a second has passed
    assert all("range" in request.headers for request in proxy.packs("GET"))
    assert not any(request.is_listing for request in proxy.requests)
    assert reader.flush()
    proxy.requests.clear()
    assert (reader.lookup(prompt), load(reader, prompt)) == (600, 600)
    assert proxy.packs("GET") == []
    proxied.seed(prompt)
    assert proxy.packs("PUT") == []


@slow
def test_a_save_after_a_shared_hit_asks_only_for_the_last_cell(proxied, proxy):
    proxied.seed(chain((1, 600)))
    node = proxied.node()
    assert load(node, chain((1, 600))) == 600 and node.flush()
    proxy.requests.clear()
    assert save(node, chain((1, 600), (2, 4)), start=600)
    assert {request.path.split(".")[1] for request in proxy.packs("GET")} <= {"512", "600"}
    assert len(proxy.packs("PUT")) == 1


@slow
def test_a_large_pack_goes_in_one_conditional_request(proxied, proxy):
    proxied.seed(chain((1, 16), ns=WIDE), compression="off")
    (request,) = (request for request in proxy.requests if ".pack" in request.path and request.method != "GET")
    assert request.headers["if-none-match"] == "*" and request.size > 2**23


@slow
def test_a_server_that_ignores_the_condition_costs_only_blocks(proxied, proxy):
    proxied.seed(chain((1, 10)))
    early = proxied.node()
    assert early.lookup(chain((1, 10))) == 10

    def overwrite(request):
        if request.method == "PUT" and request.path.endswith(".pack"):
            proxied.storage.delete([request.path.partition("kvoffload-1/")[2]])
        return s3_error(404, "NoSuchKey") if request in proxy.packs("GET")[:1] else None

    proxy.requests.clear()
    proxy.intercept = overwrite
    proxied.seed(chain((1, 6), (2, 3)))
    assert (load(early, chain((1, 10))), load(early, chain((1, 6), (2, 3)))) == (6, 9)


@slow
def test_a_writer_that_gets_412_uploads_from_where_it_differs(proxied, proxy):
    proxied.seed(chain((1, 10)))
    failing(proxy, "GET", 1, s3_error(404, "NoSuchKey"))  # as if the other's upload had ended just after we looked
    proxied.seed(chain((1, 6), (2, 3)))
    assert len(proxy.packs("PUT")) == 2
    assert [(header.depth, header.blocks) for header in proxied.headers()] == [(0, 10), (6, 3)]


@slow
@pytest.mark.parametrize("answer", [(409, "ConditionalRequestConflict"), (503, "SlowDown"), (500, "InternalError")])
def test_an_upload_is_retried(proxied, proxy, answer):
    failing(proxy, "PUT", 2, s3_error(*answer))
    proxied.seed(chain((1, 4)))
    assert len(proxy.packs("PUT")) == 3
    assert load(proxied.node(), chain((1, 4))) == 4


@slow
def test_a_conflict_is_not_taken_for_an_object_that_makes_another_needless(proxied, proxy, run, monkeypatch):
    proxied.seed(chain((1, 4)))
    plain = proxied.names()
    monkeypatch.setenv(VARIABLE, str(key_file(proxied.folder, NEW)))
    failing(proxy, "PUT", 100, s3_error(409, "ConditionalRequestConflict"))
    assert "409" in run("migrate", "encrypt", "--shared", proxied.url, code=1, text=True).err
    assert proxied.names() == plain
    failing(proxy, "PUT", 1, s3_error(409, "ConditionalRequestConflict"))
    run("migrate", "encrypt", "--shared", proxied.url)
    assert load(proxied.node(), chain((1, 4))) == 4


@slow
def test_doctor_and_purge_say_that_a_bucket_keeps_old_versions(proxied, proxy, run, caplog):
    proxied.seed(chain((1, 4)))
    forward = proxy.forward

    def with_version(*request):
        status, headers, data = forward(*request)
        return status, [*headers, ("x-amz-version-id", "3HL4kqtJlcpXroDTDmJ")], data

    proxy.forward = with_version
    assert "keeps old versions" in run("doctor", "--shared", proxied.url, text=True).out
    run("purge", "--shared", proxied.url, "--salt", "acme", "--yes")
    assert "keeps old versions" in caplog.text


@slow
def test_a_replica_whose_credentials_only_read_obeys_quietly_and_is_not_listed(bucket, seaweed, variables, run):
    bucket.seed(chain((1, 4), cache_salt="acme"))
    run("purge", "--shared", bucket.url, "--salt", "acme", "--yes")
    variables(s3_environment(seaweed.endpoint, READER))
    with bucket.node(shared_mode="read_only") as node:
        assert node.lookup(chain((1, 4), cache_salt="acme")) == 0
    assert not [name for name in counts(node) if name.startswith("errors.")]
    status = run("purge", "--status", "--shared", bucket.url, code=1)
    assert len(status["nodes"]) == 1 and "read-only credentials" in status["cannot_know"]


@slow
@pytest.mark.parametrize("answer", [(503, "SlowDown"), (429, "TooManyRequests")])
def test_throttled_reads_are_retried(proxied, proxy, answer):
    proxied.seed(chain((1, 4)))
    node = proxied.node()
    failing(proxy, "GET", RETRIES, s3_error(*answer))
    assert load(node, chain((1, 4))) == 4
    assert len(proxy.packs("GET")) == RETRIES + 1


@slow
def test_lasting_throttling_trips_the_breaker_and_then_costs_no_requests(proxied, proxy):
    proxied.seed(chain((1, 4)))
    node = proxied.node()
    proxy.requests.clear()
    proxy.intercept = lambda request: s3_error(503, "SlowDown")
    assert [node.lookup(chain((1, 4))) for _ in range(10)] == [0] * 10
    assert len(proxy.packs("GET")) <= 3 * (RETRIES + 1)
    assert counts(node)["errors.shared_outage"] == 1
    proxy.intercept = lambda request: None
    kit.wait_for(lambda: node.lookup(chain((1, 4))) == 4)


@slow
def test_aws_timeout_bounds_a_request(proxied, proxy, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "100ms")
    answered = threading.Event()
    proxy.intercept = lambda request: answered.wait(20) and None
    with pytest.raises(SharedError, match="timed out"):
        open_storage(proxied.url).read("purges", 0, 1)
    answered.set()


@slow
def test_a_refusal_is_not_retried(proxied, proxy):
    failing(proxy, "GET", 9, s3_error(403, "AccessDenied"))
    with pytest.raises(SharedError, match="403 AccessDenied"):
        proxied.storage.read("some.pack", 0, 1)
    assert len(proxy.packs("GET")) == 1


@slow
def test_listing_and_deleting_go_past_1000_objects_and_lookups_do_not_care(proxied, proxy, seaweed):
    proxied.seed(chain((1, 4)))
    names = [f"packs/{'ab' * 16}/00/{number:064x}.0.0.pack" for number in range(1100)]
    direct, link = seaweed.client(proxied.url.split("/", 3)[3] + "/kvoffload-1"), Link(proxied.url)
    link.each(lambda name: direct.put(name, b"x"), names)
    link.close()
    node = proxied.node()
    proxy.requests.clear()
    assert node.lookup(chain((1, 4))) == 4
    assert len(proxy.packs("GET")) == 1
    assert set(names) < set(proxied.names())
    assert any("continuation-token" in request.path for request in proxy.requests)
    done = kit.cli_json("gc", "--shared", proxied.url, "--max-size", "0")
    assert done["packs"] == 1101
    assert proxied.names() == []


@slow
def test_read_only_credentials_cost_the_uploads_and_nothing_else(bucket, seaweed, monkeypatch, caplog):
    bucket.seed(chain((1, 4)))
    for name, value in s3_environment(seaweed.endpoint, READER).items():
        monkeypatch.setenv(name, value)
    node = bucket.node()
    assert save(node, chain((2, 4)))
    assert load(node, chain((1, 4))) == 4
    assert counts(node)["errors.upload"] and not counts(node)["errors.shared_outage"]
    assert "403 AccessDenied" in caplog.text


@slow
def test_credentials_reach_no_log_file_or_output(proxied, proxy, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    secrets = (*WRITER, "dummy-session-token")
    # S3 echoes the key id and the signed headers when it does not like a signature.
    echo = f"<AWSAccessKeyId>{WRITER[0]}</AWSAccessKeyId><CanonicalRequest>x-amz-security-token:{secrets[2]}"
    proxy.intercept = lambda request: s3_error(403, "SignatureDoesNotMatch", echo + "</CanonicalRequest>")
    with proxied.node(ram_size="8MiB") as node:
        assert not save(node, chain((1, 4))) and load(node, chain((1, 6))) == 4
    failed = kit.run_cli("stats", "--shared", proxied.url)
    assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1)
    assert "SignatureDoesNotMatch" in caplog.text and "SignatureDoesNotMatch" in failed.stderr
    files = b"".join(data or b"" for _, data in kit.snapshot(node.path).values()).decode(errors="replace")
    assert not [secret for secret in secrets if secret in caplog.text + failed.stderr + files]


@slow
def test_a_wrong_bucket_or_a_plain_http_endpoint_is_named(bucket, monkeypatch):
    with pytest.raises(SharedError, match="404 NoSuchBucket"):
        list(open_storage("s3://mistyped/kv").list("packs"))
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(SharedError, match="AWS_ALLOW_HTTP=true"):
        open_storage(bucket.url).read("purges", 0, 1)


@slow
def test_the_metadata_service_is_not_asked_where_that_is_ruled_out(proxied, proxy, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.endpoint)  # so that even a failure here stays on loopback
    proxy.intercept = lambda request: (404, b"")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(kv.InputError, match="give no credentials"):
        proxied.node()
    assert proxy.requests == []
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with pytest.raises(SharedError, match="no credentials were found"):
        open_storage(proxied.url).read("purges", 0, 1)
    assert {request.path for request in proxy.requests} == {"/latest/api/token"}


@slow
def test_a_server_without_conditional_puts_gets_plain_ones(proxied, proxy, run):
    proxy.intercept = lambda request: s3_error(501, "NotImplemented") if "if-none-match" in request.headers else None
    with proxied.node() as node:
        assert save(node, chain((1, 600)))
    assert len(proxy.packs("PUT")) == 3 and not [name for name in counts(node) if name.startswith("errors.")]
    proxied.seed(chain((1, 6), (2, 3)))
    assert (load(proxied.node(), chain((1, 600))), load(proxied.node(), chain((1, 6), (2, 3)))) == (600, 9)
    assert doctor(run, proxied.url)["shared_conditions"]["status"] == "warning"


@slow
def test_aws_ca_bundle_is_trusted_and_other_variables_still_count(seaweed, fleet_at, tmp_path, monkeypatch):
    with contextlib.closing(Proxy(seaweed.port, certificates.issue(tmp_path))) as proxy:
        fleet = fleet_at(f"s3://{BUCKET}", s3_environment(proxy.endpoint))
        with pytest.raises(SharedError, match="set AWS_CA_BUNDLE"):
            fleet.storage.read("purges", 0, 1)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        monkeypatch.setenv("AWS_USER_AGENT", "a-fleet")
        monkeypatch.setenv("AWS_TIMEOUT", "20s")
        fleet.seed(chain((1, 4)))
        assert load(fleet.node(), chain((1, 4))) == 4
        assert {request.headers["user-agent"] for request in proxy.requests} == {"a-fleet"}
    for name, cause in (("missing.pem", "No such file"), ("node0/shared.json", "not a PEM file")):
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / name))
        with pytest.raises(kv.InputError, match=f"AWS_CA_BUNDLE.*{cause}"):
            open_storage(fleet.url)


@slow
@pytest.mark.parametrize("action", ["s3:PutObject", "s3:GetObject", "s3:ListBucket", "s3:DeleteObject"])
def test_doctor_names_the_missing_permission(proxied, proxy, run, action):
    proxy.intercept = lambda request: s3_error(403, "AccessDenied") if action_of(request) == action else None
    (remedy,) = failures(doctor(run, proxied.url, code=1)).values()
    assert remedy.startswith(f"grant {action}")


@slow
def test_doctor_tells_read_only_credentials_from_wrong_ones(bucket, seaweed, variables, run):
    variables(s3_environment(seaweed.endpoint, READER))
    assert failures(doctor(run, bucket.url, code=1)).keys() == {"shared_create", "shared_delete"}
    variables(s3_environment(seaweed.endpoint, (WRITER[0], "wrong")))
    assert "SignatureDoesNotMatch" in doctor(run, bucket.url, code=1)["shared"]["finding"]
