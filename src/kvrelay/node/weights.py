"""The version of a server's weights, and of each adapter's. KV moves only between equal versions.

A version is a digest of content, so it is the same for any path, parallelism and back end. An
engine can change weights and keep its cache. Until that is empty, the version names the earlier
weights too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol

import torch

from kvrelay.core.recent import Recent
from kvrelay.kernels.checksum import page_sums

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_ADAPTERS_IN_STATUS = 256
_DIGITS = 16
_UNNAMED = ""  # stands for weights that no checkpoint describes


class Adapter(Protocol):
    """The engine's own description of a LoRA adapter."""

    lora_name: str
    lora_path: str
    adapter_id: int


@dataclass(frozen=True)
class Version:
    content: str
    earlier: frozenset[str] = frozenset()  # whose KV may still be cached

    def followed_by(self, content: str, cache_is_empty: bool) -> "Version":
        earlier = frozenset() if cache_is_empty else self.earlier | {self.content}
        return Version(content, earlier - {content})

    def __str__(self) -> str:
        if not self.earlier:
            return self.content
        return f"{self.content} with a cache from {digest(*sorted(self.earlier))}"


class Weights:
    """Only the engine's thread changes it. Any thread may read `version` and `adapters`."""

    def __init__(
        self,
        checkpoint: NamedTensors | None,
        parameters: Callable[[], NamedTensors],
        read_adapter: Callable[[Any], str] = repr,
        has_adapter: Callable[[Any], bool] = bool,
    ) -> None:
        """`parameters` are this rank's own, which are equal only on a server of the same layout."""
        self.adapters: dict[str, str] = {}  # the versions of the latest, by name
        self.changes = 0  # of the weights or of an adapter, under one name
        self._parameters = parameters
        self._read_adapter, self._has_adapter = read_adapter, has_adapter
        self._tensors: dict[str, int] = {}  # a digest of each
        self._sum = 0  # of those, since an update may come one tensor at a time
        self._adapters: dict[tuple[str, str], Version] = {}
        self._keys = defaultdict[int, set[tuple[str, str]]](set)  # by adapter id
        self._latest = Recent[str, Adapter](_ADAPTERS_IN_STATUS)  # to be loaded under each name
        self._cache_is_empty = True
        self._at_pause: tuple[str, int] | None = None
        self._was_written = False  # directly, as the engine has told
        if checkpoint is None:
            self._set(_UNNAMED, self._digest_parameters())
        for name, tensor in checkpoint or ():
            self._set(name, _digest_tensor(name, tensor))
        self._stepped = Version(self._content)  # as of the last step

    @property
    def version(self) -> str:
        return str(self._stepped.followed_by(self._content, self._cache_is_empty))

    def version_with(self, adapter: Adapter | None) -> str:
        if adapter is None:
            return self.version
        if _key(adapter) not in self._adapters or not self._has_adapter(adapter):
            self.note_adapter(adapter)  # the engine is about to read it
        return f"{self.version} and {self._adapters[_key(adapter)]}"

    def loading(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Pass on the tensors of an update."""
        for name, tensor in tensors:
            if _has_bytes(tensor):
                new = _digest_tensor(name, tensor)
                if tensor.is_floating_point() and tensor.isnan().any():  # a patch: NaN means "keep"
                    new = int(digest(self._tensors.get(name), new), 16)
                self._set(name, new)
            yield name, tensor

    def end_first_load(self) -> None:
        """For an engine that gave its checkpoint to `loading`, unless it loads in another way."""
        if not self._tensors:
            self._set(_UNNAMED, self._digest_parameters())

    def note_direct_write(self) -> None:
        """To the parameters, which are digested before the next step that is not paused."""
        self._was_written = True

    def note_adapter(self, adapter: Adapter) -> None:
        """Its files have been read. Loaded in place, they also serve requests for an old path."""
        content, keys = self._read_adapter(adapter), self._keys[adapter.adapter_id]
        keys.add(_key(adapter))
        for key in keys:
            before = self._adapters.get(key, Version(content))
            self.changes += before.content != content
            self._adapters[key] = before.followed_by(content, self._cache_is_empty)
        named = self._latest.pop(adapter.lora_name, adapter)
        self._latest[adapter.lora_name] = max(adapter, named, key=lambda each: each.adapter_id)
        self._publish_adapters()

    def begin_step(self, *, is_paused: bool, was_empty: bool, is_empty: bool) -> None:
        """Every cache `was_empty` at some time since the last step, and the pool `is_empty` now."""
        self._look_for_direct_writes(is_paused)
        self.changes += self._stepped.content != self._content
        self._stepped = self._stepped.followed_by(self._content, self._cache_is_empty or was_empty)
        if was_empty and not self._cache_is_empty:
            self._adapters = {key: Version(old.content) for key, old in self._adapters.items()}
            self._publish_adapters()
        self._cache_is_empty = is_empty and (was_empty or self._cache_is_empty)

    @property
    def _content(self) -> str:
        return f"{self._sum % 16**_DIGITS:0{_DIGITS}x}"

    def _set(self, name: str, new: int) -> None:
        self._sum += new - self._tensors.get(name, 0)
        self._tensors[name] = new

    def _publish_adapters(self) -> None:
        self.adapters = {
            name: str(self._adapters[_key(each)]) for name, each in self._latest.items()
        }

    def _look_for_direct_writes(self, is_paused: bool) -> None:
        """Some updates write to the parameters, and pass no checkpoint's tensors."""
        if is_paused and not self._at_pause:
            self._at_pause = self._content, self._digest_parameters()
        elif self._was_written and not is_paused:
            self._at_pause, self._was_written = None, False
            self._set(_UNNAMED, self._digest_parameters())
        elif self._at_pause and not is_paused:
            (content, before), self._at_pause = self._at_pause, None
            if content == self._content and (after := self._digest_parameters()) != before:
                self._set(_UNNAMED, after)

    def _digest_parameters(self) -> int:
        named = ((name, each) for name, each in self._parameters() if _has_bytes(each))
        # In the order of its memory, since the GPU may have no room for a copy.
        return digest_tensors((name, each.permute(each.dim_order())) for name, each in named)


def digest_tensors(tensors: NamedTensors) -> int:
    """In any order."""
    return sum(_digest_tensor(name, tensor) for name, tensor in tensors)


def digest(*facts: object) -> str:
    return sha256(repr(facts).encode()).hexdigest()[:_DIGITS]


def _key(adapter: Adapter) -> tuple[str, str]:
    """By this, the engine's cache tells adapters apart."""
    return adapter.lora_name, adapter.lora_path


def _digest_tensor(name: str, tensor: torch.Tensor) -> int:
    content = sha256(page_sums(tensor)).digest() if _has_bytes(tensor) else None
    return int(digest(name, tensor.dtype, tuple(tensor.shape), content), 16)


def _has_bytes(tensor: torch.Tensor) -> bool:
    """Unlike a wrapper, or one that only stands for a shape."""
    return type(tensor.data) is torch.Tensor and not tensor.is_meta
