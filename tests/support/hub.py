"""A repository that seems to have been downloaded, on a machine with no connection."""

import shutil


def put_in_hub_cache(monkeypatch, cache, repository, files, commit="0" * 40):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = cache / f"models--{repository.replace('/', '--')}"
    (folder / "refs").mkdir(parents=True, exist_ok=True)
    (folder / "refs" / "main").write_text(commit)
    return shutil.copytree(files, folder / "snapshots" / commit)
