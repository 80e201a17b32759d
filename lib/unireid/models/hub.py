"""Where a tower's pretrained weights come from, and which commit of them.

Files are always asked for by commit. So they cannot change upstream, and a download is never checked again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from unireid.models.specs import TowerSpec
from unireid.utils.digests import digest, path_digest
from unireid.utils.errors import UserError, lacks_memory, require
from unireid.utils.settings import Settings

# Those of the shipped profiles and names. Any other model stays at the commit that was first downloaded.
REVISIONS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
}


def key_of(settings: Settings, exclude: Any = None) -> str:
    """A hash in which pretrained weights count by their commit or their content, and not by their place."""
    encoders: list[TowerSpec] = []
    fields = settings.model_dump(mode="json", exclude=exclude, context=encoders)
    return digest([fields, list(map(_with_weights, encoders))])


def _with_weights(spec: TowerSpec) -> dict:
    fields = spec.model_dump(mode="json")
    with fetching(spec):
        place = source(spec)
        if place and Path(place).exists():
            return fields | {"name" if place == spec.name else "pretrained": path_digest(Path(place))}
        return fields | {"revision": revision(spec)}


def source(spec: TowerSpec) -> str:
    """A repository of the hub, a file or a folder. It is empty if there is none."""
    if spec.pretrained and spec.library == "open_clip":
        import open_clip

        known = open_clip.get_pretrained_cfg(spec.name, spec.tag)
        require(
            known or Path(spec.tag).is_file(),
            f"`pretrained: {spec.tag}` is no file, and no tag of {spec.name}. Its tags are "
            f"{open_clip.list_pretrained_tags_by_model(spec.name)}.",
        )
        return known.get("hf_hub", "").rstrip("/") if known else spec.tag
    require(
        isinstance(spec.pretrained, bool),
        f"`pretrained: {spec.pretrained}` names weights, which only open_clip takes. Give true or false. For "
        "timm put a tag in `name`, and for transformers make `name` the folder that holds them.",
    )
    if spec.pretrained and spec.library == "timm":
        return timm_config(spec).hf_hub_id or ""
    return spec.name if spec.library == "transformers" else ""


def revision(spec: TowerSpec) -> str:
    """Empty unless the weights are on the hub."""
    repository = source(spec)
    if Path(repository).exists():
        return ""
    if repository in REVISIONS:
        return REVISIONS[repository]
    name = "open_clip_config.json" if spec.library == "open_clip" else "config.json"
    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name)).parent.name


def pinned(spec: TowerSpec, file: str) -> dict:
    """Options for transformers. Once it has `file`, it must not ask the hub for others that may not exist."""
    commit = revision(spec)
    cached = commit and try_to_load_from_cache(spec.name, file, revision=commit)
    return {"revision": commit, "local_files_only": bool(cached) and isinstance(cached, str)}


def timm_config(spec: TowerSpec) -> Any:
    import timm

    require(timm.is_model(spec.name), f"timm has no model {spec.name!r}. Try resnet18.a1_in1k.")
    return timm.get_pretrained_cfg(spec.name)


@contextmanager
def fetching(spec: TowerSpec, saved: Path | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library wraps a failed download in errors of its own.
        needs_hub = spec.pretrained or spec.library == "transformers"
        if saved or not needs_hub or isinstance(error, UserError) or lacks_memory(error):
            raise
        raise UserError(
            f"Cannot get the pretrained {spec.name}. Check its name, and connect to the network once: it is "
            f"then kept in the Hugging Face cache. The cause: {str(error).partition(chr(10))[0]}"
        ) from None
