"""The examples of docs/encryption.md."""

import dataclasses

import pytest

from kvoffload.maintenance.encrypting import KeyChangeReport
from tests.docs.pages import ROOT, examples, run_shell
from tests.tiers import kit
from tests.tiers.encryption.support import NEW, VARIABLE, key_file, leaks, prompt

PAGE = "docs/encryption.md"


@pytest.mark.slow
def test_a_store_and_its_tier_are_encrypted_and_get_a_new_key(path, tmp_path):
    url, keys = f"file://{tmp_path}/tier", tmp_path / "keys"
    places = {"/etc/kv/keys": keys, "/var/cache/kv": path, "s3://my-bucket/kv": url}
    set_up, make_plain, encrypt, rekey = examples(PAGE, "sh", places)
    with kit.open_store(path, shared=url) as store:
        assert kit.save(store, prompt(6))
    assert run_shell(set_up + encrypt).count("Encrypted 1 pack") == 2 and leaks(tmp_path, prompt(6)) == set()
    keys.write_text(f"{NEW.hex()}\n{keys.read_text()}")
    assert run_shell(rekey, **{VARIABLE: str(keys)}).count("Encrypted 1 pack") == 2
    for folder, shared in ((path, None), (tmp_path / "new", url)):
        with kit.open_store(folder, shared=shared, encryption_key_file=key_file(tmp_path, NEW)) as store:
            assert kit.load(store, prompt(6)) == 6
    run_shell(make_plain)
    with kit.open_store(tmp_path / "keyless", shared=url) as store:
        assert kit.save(store, prompt(6))


def test_every_field_of_the_report_is_described():
    assert [
        it.name for it in dataclasses.fields(KeyChangeReport) if f"`{it.name}`" not in (ROOT / PAGE).read_text()
    ] == []
