"""`torch-metalq cache`."""

import argparse
import json
import os
from datetime import datetime
from typing import Any

from .._base.text import format_bytes, format_table
from .._hf import model_cache
from .._hf.model_cache import CachedModel
from . import options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "cache",
        help="list or clear the models that were quantised at launch",
        description="A float model that is quantised at launch is kept, so that the next launch "
        "is quick. The originals are never touched.",
    )
    parser.set_defaults(run=_run, last="name")
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("name", nargs="?", help="only this model's copies, or the one with this id")
    options.add_json(parser)


def _is_called(model: CachedModel, name: str) -> bool:
    as_path = os.path.abspath(os.path.expanduser(name))
    return model.name == as_path or name.lower() in (model.name.lower(), model.folder.name)


def _as_row(model: CachedModel) -> dict[str, Any]:
    used = datetime.fromtimestamp(model.last_used).isoformat(" ", "minutes")
    name = model.name or "(damaged)"
    facts = {"settings": model.settings, "bytes": model.size, "last_used": used}
    return {"id": model.folder.name, "model": name, **facts}


def _run(arguments: argparse.Namespace) -> None:
    limit, folder = model_cache.cache_limit(), model_cache.cache_folder()
    models = model_cache.cached_models()
    if arguments.name is not None:
        models = [model for model in models if _is_called(model, arguments.name)]
        if not models:
            raise ValueError(f"the cache holds no {arguments.name}; `torch-metalq cache` lists it")
    if arguments.action == "clear":
        for model in models:
            model_cache.remove(model.folder)
        model_cache.remove_leftovers()
    rows = list(map(_as_row, models))
    if arguments.json:
        print(json.dumps({"folder": str(folder), "limit": limit, "models": rows}, indent=2))
        return
    count = f"{len(rows)} {'model' if len(rows) == 1 else 'models'}"
    total = format_bytes(sum(model.size for model in models))
    if arguments.action == "clear":
        print(f"Removed {count}, {total}")
        return
    if rows:
        cells = [tuple((row | {"bytes": format_bytes(row["bytes"])}).values()) for row in rows]
        print(format_table([("id", "model", "settings", "size", "last used"), *cells], "<<<><"))
    print(f"{count}, {total} of at most {format_bytes(limit)}, in {folder}")
