"""What `kvoffload doctor` says of the installed SGLang, which it does not import."""

from kvoffload.inspection.doctor import Check
from kvoffload_sglang.versions import SUPPORTED, installed, is_supported


def check_version() -> Check:
    if (version := installed()) is None:
        return Check("sglang", "ok", "not installed here")
    if not is_supported(version):
        return Check("sglang", "failed", f"{version} would be served uncached", f"install SGLang {SUPPORTED}")
    return Check("sglang", "ok", version)
