"""Reading and writing a run folder.

Its files are JSON and safetensors, so loading them executes nothing. A backbone's class is
imported only if the user has allowed it.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy

from hgru_gym._support.files import is_remote, local_path, reserve, write_bytes, write_json
from hgru_gym.data.log import Log
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require
from hgru_gym.models.settings import ModelSettings
from hgru_gym.runs.methods import ENVIRONMENT, FINAL
from hgru_gym.runs.ownership import RUN, STAGES, STUDY, own_files
from hgru_gym.runs.settings import parse_settings
from hgru_gym.runs.upgrade import FORMAT, as_stored_before_format_3, upgrade_manifest

if TYPE_CHECKING:
    import torch

    from hgru_gym.models.frozen import FrozenModel

DEMO_RUN = Path(__file__).parents[1] / "demo_run"
_LOG_ARRAYS = ("items", "session_offsets", "user_offsets", "session_splits", "session_times")


def _digest(*values: Any) -> str:
    """Return the SHA-256 digest of some arrays' bytes, and of other values as JSON."""
    digest = hashlib.sha256()
    for value in values:
        is_array = isinstance(value, np.ndarray)
        digest.update(np.ascontiguousarray(value).data if is_array else json.dumps(value).encode())
    return digest.hexdigest()


def _digest_by_name(values: Mapping[str, Any]) -> str:
    return _digest(*map(values.get, sorted(values)))


def log_digest(log: Log) -> str:
    """Return the digest of a log's ids, sessions and splits."""
    return _digest([log.user_ids, log.item_ids], *(getattr(log, name) for name in _LOG_ARRAYS))


def _extras(log: Log) -> dict[str, Any]:
    """Return the optional fields that `log` has, such as event times and the catalogue."""
    return {
        field.name: value
        for field in fields(log)
        if field.default is None and (value := getattr(log, field.name)) is not None
    }


class Run:
    """An existing run folder. Stored arrays have names such as `models/hgru4rec`."""

    def __init__(self, path: "str | Path | Run") -> None:
        self.path: Path = path.path if isinstance(path, Run) else local_path(path).resolve()
        if not (self.path / RUN).is_file():
            require(
                not (self.path / STUDY).is_file(),
                f"{path} holds a run for each seed: give one of its seed-N folders.",
            )
            raise InputError(
                f"There is no run at {path}: make one with `hgru run LOG --out {path}`."
            )
        self.manifest = read_manifest(self.path)
        require(
            "log" in self.manifest,
            f"The run at {path} was never finished: repeat the command that began it.",
        )

    def __str__(self) -> str:
        return f"The run in {self.path}"

    @classmethod
    def at(cls, source: object) -> "Run | None":
        """Return the run that `source` names, or None for anything else, such as a log."""
        if not isinstance(source, str | Path) or is_remote(source):
            return None
        return cls(source) if (local_path(source) / RUN).is_file() else None

    @classmethod
    def create(cls, path: Path, log: Log, counts: Mapping[str, Any], settings: Any) -> "Run":
        """Store a prepared log. `run.json` is written last, and marks the folder as whole."""
        stored = {name: getattr(log, name) for name in _LOG_ARRAYS} | _extras(log)
        lists = {name: x for name, x in stored.items() if isinstance(x, list)}
        arrays = {name: np.ascontiguousarray(x) for name, x in stored.items() if name not in lists}
        write_bytes(path / "log.safetensors", safetensors.numpy.save(arrays))
        write_json(path / "ids.json", {"users": log.user_ids, "items": log.item_ids, **lists})
        write_json(path / "data.json", counts)
        manifest = {"format": FORMAT, "log": log_digest(log), "data": asdict(settings)}
        write_json(path / RUN, manifest | {"extras": _digest_by_name(_extras(log))})
        return cls(path)

    @cached_property
    def log(self) -> Log:
        """The prepared log, checked against the manifest's digests."""
        ids = self.read_json("ids.json")
        arrays: dict[str, Any] = self._read_arrays("log")[0]
        with suppress(KeyError, TypeError):
            log = Log(user_ids=ids.pop("users"), item_ids=ids.pop("items"), **arrays, **ids)
            if self.holds(log):
                return log
        raise _damaged(self.file("log"), "with ids.json, it is not the log that run.json names")

    @cached_property
    def test_sessions(self) -> np.ndarray:
        """The test sessions that are scored: all, or on a large log those of a sample of users."""
        log, sessions = self.log, self.log.sessions("test")
        total = len(log.targets(sessions))
        # A run from before this setting has stored the ranks of every target.
        limit = self.manifest["data"].get("max_test_targets") or total
        if total <= limit:
            return sessions
        scorable = np.unique(log.session_users[log.with_targets(sessions)])
        places = scorable.searchsorted(log.session_users[sessions])
        return sessions[places * limit % total < limit]

    @property
    def data_settings(self) -> DataSettings:
        """The settings that the log was prepared with."""
        return parse_settings(DataSettings, self.manifest["data"])

    @property
    def is_update(self) -> bool:
        """Whether `hgru update` made this run."""
        return "update" in self.read_json("data.json")

    def require_held_out(self) -> None:
        """Refuse an update, which has no held-out sessions."""
        require(
            not self.is_update,
            f"{self} is an update, fitted on all that it holds, so it has no held-out sessions or "
            "results: use the run that it came from, or make a new one from the whole log.",
        )

    def holds(self, log: Log) -> bool:
        """Return whether `log` is this run's log, as far as the run's format can tell."""
        if self.manifest["format"] < 3:
            log = as_stored_before_format_3(log)
        if self.manifest["extras"] is None:  # times may be extra, but a catalogue would be lost
            same_extras = not any(name.startswith("item_") for name in _extras(log))
        else:
            same_extras = self.manifest["extras"] == _digest_by_name(_extras(log))
        return same_extras and self.manifest["log"] == log_digest(log)

    @cached_property
    def _catalogue(self) -> str:
        return _digest(self.log.item_ids)

    def file(self, name: str) -> Path:
        """Return the path of the arrays called `name`."""
        return self.path / f"{name}.safetensors"

    def names(self, folder: str) -> list[str]:
        """Return the names of what the run stored in `folder`, without the user's files."""
        own = own_files(self.path)
        files = (self.path / folder).glob("*.safetensors")
        return sorted(file.stem for file in files if f"{folder}/{file.name}" in own)

    def has(self, name: str) -> bool:
        """Return whether the run holds arrays called `name`."""
        return self.file(name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the contents of one of the run's JSON files."""
        return read_json(self.path / name)

    def save(self, name: str, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Store arrays or tensors, with `metadata` as JSON."""
        arrays = {
            key: np.array(
                value if isinstance(value, np.ndarray) else value.numpy(force=True), order="C"
            )
            for key, value in tensors.items()
        }
        own = {"catalogue": self._catalogue, "digest": _digest_by_name(arrays)}
        metadata = {"facts": json.dumps({**metadata, **own})}
        reserve(self.file(name))
        write_bytes(self.file(name), safetensors.numpy.save(arrays, metadata))

    def require(self, name: str) -> None:
        """Refuse a run that does not hold `name`."""
        require(
            self.has(name),
            f"The run at {self.path} has no {name}: train it with `hgru run` or `hgru fit`.",
        )

    def require_finished(self) -> None:
        """Refuse a run that `hgru run` or `hgru update` began and did not finish training.

        Those commands alone write `config.json`, and do so before their first stage.
        """
        require(
            self.has(f"models/{FINAL}") or not self.is_update,
            f"{self} is unfinished: repeat the `hgru update` that began it.",
        )
        missing = [name for name in STAGES if not self.has(name)]
        config = self.path / "config.json"
        require(
            not (missing and config.exists() and config.name in own_files(self.path)),
            f"{self} is unfinished, as it has no {' and no '.join(missing)}: repeat the `hgru run` "
            "that began it. To use it as it is, delete its config.json.",
        )

    def require_scored(self) -> None:
        """Refuse a run that has no test results."""
        self.require_held_out()
        self.require_finished()
        require(
            (self.path / "results.json").exists(),
            f"{self} has not been scored: do that with `hgru evaluate {self.path}`.",
        )

    def load(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return stored arrays and their metadata, once their checksums match."""
        self.require(name)
        arrays, metadata = self._read_arrays(name)
        require(
            metadata.pop("catalogue", None) == self._catalogue,
            f"{self.file(name)} was made for another catalogue of items: restore this run's own "
            "file, or delete it and repeat `hgru run`.",
        )
        if metadata.get("digest") != _digest_by_name(arrays):
            raise _damaged(self.file(name), "its checksum does not match")
        return arrays, metadata

    def digest(self, name: str) -> str:
        """Return the checksum of stored arrays."""
        return self.metadata(name)["digest"]

    def metadata(self, name: str) -> dict[str, Any]:
        """Return the metadata of stored arrays, without reading them."""
        self.require(name)
        return self._read_arrays(name, metadata_only=True)[1]

    def current_metadata(self, name: str) -> dict[str, Any]:
        """Return a derived file's metadata, or {} if it is missing or its weights have changed."""
        metadata = self.metadata(name) if self.has(name) else {}
        sources = metadata.get("sources", {}).items()
        unchanged = all(self.has(source) and self.digest(source) == old for source, old in sources)
        return metadata if unchanged else {}

    def save_model(self, name: str, model: "FrozenModel", metadata: Mapping[str, Any]) -> None:
        """Store a model under `models/`, with its settings."""
        own = {"settings": asdict(model.network.settings), "hidden_size": model.hidden_size}
        self.save(f"models/{name}", model.state(), {**metadata, **own})

    @property
    def hidden_size(self) -> int:
        """The size of the states that agents act on."""
        metadata = self.metadata(f"models/{ENVIRONMENT}")
        return metadata.get("hidden_size", metadata["settings"]["hidden_size"])

    def backbone(self) -> dict[str, Any]:
        """Return the models' `class_path`, and whether any of them was `pretrained`."""
        metadata = {name: self.metadata(f"models/{name}") for name in self.names("models")}
        model = metadata.get(FINAL) or metadata[ENVIRONMENT]
        settings = parse_settings(ModelSettings, model["settings"])
        pretrained = any(one.get("pretrained") for one in metadata.values())
        return {"class_path": settings.class_path, "pretrained": pretrained}

    def load_model(self, name: str, device: "str | torch.device") -> "FrozenModel":
        """Return a stored model, frozen, on `device`."""
        # Imported here so that `hgru prepare` starts without torch.
        from hgru_gym.models.frozen import FrozenModel

        arrays, metadata = self.load(f"models/{name}")
        try:
            settings = parse_settings(ModelSettings, metadata["settings"])
            model = FrozenModel.from_state(arrays, settings, device)
            model.split = metadata["sessions"]
            return model
        except (KeyError, TypeError) as error:
            raise _damaged(self.file(f"models/{name}"), repr(error)) from error

    def _read_arrays(
        self, name: str, metadata_only: bool = False
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        try:
            with safetensors.safe_open(self.file(name), "numpy") as stored:
                keys = [] if metadata_only else stored.keys()
                metadata = json.loads((stored.metadata() or {}).get("facts", "{}"))
                return {key: stored.get_tensor(key) for key in keys}, metadata
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise _damaged(self.file(name), error) from error


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a run folder's `run.json`, upgraded to the current format."""
    manifest = read_json(path / RUN)
    require(RUN in own_files(path), f"{path / RUN} is damaged, or not hgru's: give a run folder.")
    return upgrade_manifest(manifest, path)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or raise an error that names the damage."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from error
    if not isinstance(value, dict):
        raise _damaged(path, "not a JSON object")
    return value


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is missing or damaged ({cause}): restore it from a copy, or make the run again."
    )
