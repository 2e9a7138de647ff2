"""The reading of Stable-Baselines3's files. They hold pickles, none of whose code is ever run."""

import base64
import contextlib
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from randori.base.errors import UsageError
from randori.base.types import Array

_MAX_BYTES = 2**30  # Of one file, or of one in the zip.


class SavedModel(NamedTuple):
    """A model's plain attributes, and its policy's weights."""

    data: dict[str, Any]  # An object is a dict of its attributes as text.
    weights: dict[str, Array]


class Statistics(NamedTuple):
    """The count, mean and variance of something that `VecNormalize` standardises."""

    samples: float
    mean: Array
    variance: Array  # With its epsilon.


class SavedNormaliser(NamedTuple):
    """What a `VecNormalize` does."""

    observations: dict[str | None, Statistics]  # By key, or None if they are not a Dict.
    clip: float
    reward_scale: float


def read_model(path: Path) -> SavedModel:
    """The content of a model's zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(each.file_size > _MAX_BYTES for each in archive.infolist()):
                raise UsageError(f"{path} holds a file of over 1 GiB, which is the limit.")
            data = dict(json.loads(archive.read("data")))
            content = io.BytesIO(archive.read("policy.pth"))
        tensors = torch.load(content, map_location="cpu", weights_only=True)
        return SavedModel(data, {name: each.double().numpy() for name, each in tensors.items()})
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror or error}.") from None
    except Exception:  # Each layer fails in its own way.
        raise UsageError(
            f"{path} is not a model of Stable-Baselines3 that holds only weights. Give the zip "
            "that model.save() wrote."
        ) from None


def read_normaliser(path: Path) -> SavedNormaliser:
    """The content of a saved `VecNormalize`."""
    try:
        with path.open("rb") as file:
            saved = _InertUnpickler(io.BytesIO(file.read(_MAX_BYTES))).load().state
        epsilon = _array(saved["epsilon"])

        def statistics(moments: "_Inert") -> Statistics:
            count, mean, variance = (_array(moments.state[n]) for n in ("count", "mean", "var"))
            return Statistics(float(count), mean.ravel(), variance.ravel() + epsilon)

        by_key = saved["obs_rms"] if saved["norm_obs"] else {}
        by_key = by_key if isinstance(by_key, dict) else {None: by_key}
        scale = np.sqrt(statistics(saved["ret_rms"]).variance.item()) if saved["norm_reward"] else 1
        observations = {key: statistics(each) for key, each in by_key.items()}
        return SavedNormaliser(observations, float(_array(saved["clip_obs"])), float(scale))
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from None
    except Exception:
        raise UsageError(
            f"{path} is not what VecNormalize.save() writes. Give that file."
        ) from None


def saved_observation(model: SavedModel, name: str, key: str | None) -> Array | None:
    """The first copy's flat observation in an attribute, or its part with this `key`, if any."""
    with contextlib.suppress(Exception):
        saved = _InertUnpickler(
            io.BytesIO(base64.b64decode(model.data[name][":serialized:"]))
        ).load()
        return np.ravel(_array(saved if key is None else saved[key])[0])
    return None


class _Inert:
    """A stand-in for every class and function that a pickle names. It only keeps its data."""

    name = ""
    state: Any = None
    arguments: tuple[Any, ...] = ()

    def __new__(cls, *arguments: Any, **_: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        pass

    append = extend = add = __setitem__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        return type("_Inert", (_Inert,), {"name": name})


def _array(saved: Any) -> Array:
    """The floats of a pickled number, NumPy scalar or array."""
    if not isinstance(saved, _Inert):
        return np.array(float(saved))
    if saved.name == "scalar":
        (dtype, content), shape, order = saved.arguments, (), "C"
    elif saved.name == "_frombuffer":
        content, dtype, shape, order = saved.arguments[:4]
    else:
        _, shape, dtype, is_fortran, content = saved.state
        order = "F" if is_fortran else "C"
    kind = np.dtype({"f4": "f4", "f8": "f8", "i8": "i8"}[dtype.arguments[0]])
    return np.frombuffer(content, kind).reshape(shape, order=order).astype(float)  # type: ignore[call-overload,no-any-return]
