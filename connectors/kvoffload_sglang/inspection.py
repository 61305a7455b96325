"""What `kvoffload doctor` says of the installed SGLang, which it does not import."""

from kvoffload.inspection.check import Check
from kvoffload_sglang.versions import NEWEST_TESTED, installed, is_supported, is_untested


def check_version() -> Check:
    if (version := installed()) is None:
        return Check("sglang", "ok", "not installed here")
    if not is_supported(version):
        return Check("sglang", "failed", f"{version} would be served uncached", f"install SGLang {NEWEST_TESTED}")
    if is_untested(version):
        remedy = f"upgrade kvoffload, or install SGLang {NEWEST_TESTED}"
        return Check("sglang", "warning", f"{version} is newer than any tested release", remedy)
    return Check("sglang", "ok", version)
