"""What is particular to Azure, against Azurite, and to Google Cloud Storage, against a stand-in."""

import base64
import logging

import pytest

import kvoffload as kv
from kvoffload.tiers.shared.opening import open_storage
from kvoffload.tiers.shared.storage import SharedError
from tests.tiers.kit import chain, load, save
from tests.tiers.shared.azurite import signature
from tests.tiers.shared.fleet import counts
from tests.tiers.shared.proxy import s3_error
from tests.tiers.shared.test_storage import doctor, failures

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("operation", "letter"), [("create", "w"), ("read", "r"), ("list", "l")])
def test_doctor_names_what_a_signature_lacks(azure, variables, run, operation, letter):
    variables(azure.server.environment("rwdl".replace(letter, "")))
    remedies = failures(doctor(run, azure.url, code=1))
    remedies.pop("shared_delete", None)  # Azurite answers 500 to a batch under any signature
    assert remedies.keys() == {f"shared_{operation}"} and remedies[f"shared_{operation}"].endswith(
        f"or {letter} in a SAS" + ", or set shared_mode=read_only" * (operation == "create")
    )


def test_a_signature_for_reading_costs_the_uploads_and_reaches_no_log(azure, variables, caplog):
    azure.seed(chain((1, 4)))
    caplog.set_level(logging.DEBUG)
    variables(azure.server.environment("rl"))
    node = azure.node()
    assert save(node, chain((2, 4))) and load(node, chain((1, 4))) == 4
    assert counts(node)["errors.upload"] and not counts(node)["errors.shared_outage"]
    assert "403 AuthorizationPermissionMismatch" in caplog.text
    assert "sig=" not in caplog.text and signature("rl")[-20:] not in caplog.text


def test_azures_mistakes_are_named(azure, monkeypatch, run):
    assert "404 ContainerNotFound" in doctor(run, "az://mistyped/kv", code=1)["shared"]["finding"]
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"another").decode())
    assert "403" in doctor(run, azure.url, code=1)["shared"]["finding"]
    monkeypatch.delenv("AZURE_ALLOW_HTTP")
    with pytest.raises(SharedError, match="AZURE_ALLOW_HTTP=true"):
        open_storage(azure.url).read("purges", 0, 1)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(kv.InputError, match="AZURE_STORAGE_ACCOUNT_NAME is missing"):
        open_storage(azure.url)


def test_packs_are_created_with_googles_precondition(gcs, google):
    gcs.seed(chain((1, 300)))
    assert [request.headers["x-goog-if-generation-match"] for request in google.packs("PUT")] == ["0", "0"]


def test_doctor_names_googles_permission(gcs, google, run):
    google.intercept = lambda request: s3_error(403, "AccessDenied") if request.method == "DELETE" else None
    remedy = "grant storage.objects.delete, or set shared_mode=read_only"
    assert failures(doctor(run, gcs.url, code=1)) == {"shared_delete": remedy}


def test_googles_mistakes_are_named_without_the_credentials(gcs, monkeypatch, run):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "hunter2")
    done = run("doctor", "--shared", gcs.url, code=1, text=True)
    assert "401 AuthenticationRequired" in done.out and "hunter2" not in done.out
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", '{"private_key": "hunter2"')
    with pytest.raises(kv.InputError, match="GOOGLE_") as refusal:
        open_storage(gcs.url)
    assert "hunter2" not in str(refusal.value)
