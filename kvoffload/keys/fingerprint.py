"""The identity of a model or an adapter: a digest of its files' content, wherever they lie."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from blake3 import blake3

from kvoffload.errors import InputError
from kvoffload.keys.file_digests import digest_files, stamp_files

_ATTEMPTS = 3

# Files that cannot decide KV: papers, training state, and what turns text into the token ids that keys hold anyway.
# A hub snapshot gains these one by one as programs ask for them. Every other file counts, so an unknown one misses.
_IRRELEVANT = re.compile(
    r"""
      \..* | __pycache__ | lost\+found | Thumbs\.db
    | (readme|licen[cs]e|notice|copying|use_policy)(\.(txt|rst|html))?
    | .*\.(md|pdf|png|jpe?g|gif|svg|webp|log)
    | tokenizer(_config)?\.json | tokenizer\.model | vocab\.(json|txt) | merges\.txt | added_tokens\.json
    | special_tokens_map\.json | chat_template\.(json|jinja) | generation_config\.json
    | (optimizer|scheduler)\.pt | rng_state(_\d+)?\.pth | training_args\.bin | trainer_state\.json
    | (all|eval|train)_results\.json | events\.out\.tfevents\..*
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Configs, and what vLLM's models read past its loader.
_BESIDE_WEIGHTS = re.compile(
    r".*(config|quant|index).*\.json|(params|modules)\.json|mask_embedding\.pt|audio_tokenizer|.*\.gguf"
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fingerprint(
    source: str | os.PathLike[str], *, revision: str | None = None, memo_dir: str | os.PathLike[str] | None = None
) -> str:
    """Return the hex digest of a file, a model or adapter folder, or a Hugging Face model that is already downloaded.

    A copy has the same digest at any path. `revision` picks a hub model's branch, tag or commit. Digests of large
    files are remembered in `memo_dir`, or else in the user's cache folder, so an unchanged model on a local disk is
    read once.
    """
    root = _locate(source, revision)
    return _digest(root, lambda: _list_files(root), memo_dir, None)


def fingerprint_since(root: Path, memo_dir: Path | None, asked_at_ns: int) -> str:
    """As `fingerprint`, but any read that has ended since `asked_at_ns` will do, whatever the filesystem."""
    return _digest(root, lambda: _list_files(root), memo_dir, asked_at_ns)


def fingerprint_checkpoint(
    folder: Path, weights: Collection[str], memo_dir: Path | None, asked_at_ns: int | None = None
) -> str:
    """As `fingerprint_since`, but only of these weight files within `folder`, the model's configs and its code.

    The two are equal for a folder that holds nothing else of relevance.
    """
    return _digest(folder, lambda: _checkpoint_files(folder, weights), memo_dir, asked_at_ns)


def model_label(name: str) -> str:
    """The hub id for a path into the hub's cache, which engines give in its place when they are offline."""
    match = re.search(r"/models--([^/]+)/snapshots/[0-9a-f]+/?$", name)
    return match[1].replace("--", "/") if match else name


def _digest(
    root: Path,
    list_files: Callable[[], dict[bytes, Path]],
    memo_dir: str | os.PathLike[str] | None,
    asked_at_ns: int | None,
) -> str:
    try:
        for _ in range(_ATTEMPTS):
            files = list_files()
            stamps = stamp_files(list(files.values()))
            digests = digest_files(stamps, memo_dir, asked_at_ns)
            if digests is not None and list_files() == files and stamp_files(list(files.values())) == stamps:
                return _combine(list(files), digests)
    except OSError as error:
        raise InputError(f"cannot fingerprint {root}: {error.strerror}: {error.filename or root}") from error
    raise InputError(f"cannot fingerprint {root}: it keeps changing while it is read")


def _combine(names: list[bytes], digests: list[bytes]) -> str:
    hasher = blake3(derive_key_context="kvoffload fingerprint 1")
    for name, digest in zip(names, digests, strict=True):
        hasher.update(len(name).to_bytes(8, "little") + name + digest)
    return hasher.hexdigest()


def _list_files(root: Path) -> dict[bytes, Path]:
    """The files that count, in order of their names within `root`. A lone file has no name."""
    if root.is_file():
        return {b"": root}
    if not root.is_dir():
        raise InputError(f"cannot fingerprint {root}: it is neither a regular file nor a folder")
    files = {os.fsencode(path.relative_to(root).as_posix()): path for path in _walk(root, ())}
    # Weights that are streamed from elsewhere leave such a folder, which all fine-tunes of a model would share.
    if all(name.endswith((b".json", b".py")) for name in files):
        raise InputError(f"cannot fingerprint {root}: it holds no weights")
    return dict(sorted(files.items()))


def _checkpoint_files(folder: Path, weights: Collection[str]) -> dict[bytes, Path]:
    entries = [path for path in folder.iterdir() if not _IRRELEVANT.fullmatch(path.name)]
    code = [path for path in entries if path.suffix == ".py" and path.is_file()]
    # A model's own code may import packages beside it, and read any file that it names.
    named = set(re.findall(r"[\w-]+(?:\.[\w-]+)*", " ".join(path.read_text(errors="replace") for path in code)))
    packages = {name.partition(".")[0] for name in named}
    paths = [folder / name for name in weights] + code
    for path in entries:
        is_read = _BESIDE_WEIGHTS.fullmatch(path.name)
        if path.is_file() and (is_read or path.name in named):
            paths.append(path)
        elif path.is_dir() and (is_read or path.name in packages):
            paths += [it for it in _walk(path, ()) if is_read or it.suffix == ".py" or it.name in named]
    return dict(sorted({os.fsencode(path.relative_to(folder).as_posix()): path for path in paths}.items()))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:
        return
    for path in folder.iterdir():
        if _IRRELEVANT.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, real))
        elif path.is_file():
            yield path
        elif path.is_symlink() and not path.exists():
            raise InputError(f"cannot fingerprint {folder}: the link {path.name} leads nowhere")


def _locate(source: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(source, str | os.PathLike) or not (name := os.fsdecode(source)) or "\0" in name:
        raise InputError(f"fingerprint needs a path or a Hugging Face model id, not {source!r}")
    path = os.path.expanduser(name)
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        if not _HUB_ID.fullmatch(name):
            raise InputError(f"cannot fingerprint {name}: no such file or folder") from None
        return _hub_snapshot(name, revision or "main")
    except OSError as error:
        raise InputError(f"cannot fingerprint {name}: {error.strerror}") from error
    return Path(path)


def _hub_snapshot(model_id: str, revision: str) -> Path:
    """Find a download in the hub's documented cache layout. The network is never asked: it may name other weights."""
    cache = _hub_cache()
    repo = cache / f"models--{model_id.replace('/', '--')}"
    try:
        commit = (repo / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        commit = revision
    if not re.fullmatch(r"[0-9a-f]+", commit) or not os.path.isdir(repo / "snapshots" / commit):
        raise InputError(
            f"cannot fingerprint {model_id}: no such file or folder, and revision {revision} of a Hugging Face model "
            f"of that name is not downloaded in {cache}"
        )
    return repo / "snapshots" / commit


def _hub_cache() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))
