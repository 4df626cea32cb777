"""Where a parameter's value is: with an engine, or in shards that wait for one."""

import dataclasses
import enum
import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from zerod import _C, process

if TYPE_CHECKING:
    from zerod.sharding import Sharding

_ids = itertools.count()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


@dataclasses.dataclass
class Record:
    shape: torch.Size
    # This rank's share while no engine has the parameter, unless that is unsharded for now.
    shard: Tensor | None = None
    # Weak, since the engine holds the parameter from C++, where no cycle is ever collected.
    owner: "weakref.ref[Sharding] | None" = None
    at_stage_3: bool = True
    gathers: int = 0  # The GatheredParameters that are open.
    id: int = dataclasses.field(default_factory=_ids.__next__)


_records = WeakIdKeyDictionary()


def record_of(parameter: object) -> Record | None:
    return _records.get(parameter) if isinstance(parameter, Tensor) else None


def owner_of(parameter: Tensor) -> "Sharding | None":
    record = record_of(parameter)
    return record.owner() if record and record.owner else None


def engine_of(parameter: Tensor) -> _C.Engine:
    if owner := owner_of(parameter):
        return owner.engine
    raise _C.UsageError(f"this parameter, of shape {tuple(parameter.shape)}, belongs to no engine")


def enrol(parameter: Tensor, at_stage_3: bool = True) -> Record:
    record = record_of(parameter) or Record(parameter.shape)
    _records[parameter] = record
    record.at_stage_3 = at_stage_3
    if at_stage_3 and not isinstance(parameter, Stage3Attributes):
        parameter.__class__ = _with_attributes(type(parameter))
    return record


def forget(parameter: Tensor) -> None:
    del _records[parameter]


def shard_early(parameter: Tensor, root: int = 0, place: str | None = None) -> None:
    """Collective. Keeps this rank's share of `root`'s value, and empties the parameter."""
    record = enrol(parameter)
    record.shape = parameter.shape
    record.shard = process.world().take_shard(parameter, root).to(place)
    parameter.data = parameter.new_empty(0)


def gather_early(parameter: Tensor, record: Record) -> None:
    """Collective."""
    assert record.shard is not None
    value = process.world().join_shards(record.shard, record.shape.numel())
    parameter.data = value.to(parameter).view(record.shape)


class Stage3Attributes:
    """What DeepSpeed adds to a parameter at stage 3, by which other libraries know that stage."""

    def _zerod_record(self) -> Record:
        record = record_of(self)
        if record is None or not record.at_stage_3:
            raise AttributeError("this parameter is not sharded")
        return record

    @property
    def ds_id(self) -> int:
        return self._zerod_record().id

    @property
    def ds_shape(self) -> torch.Size:
        return self._zerod_record().shape

    @property
    def ds_numel(self) -> int:
        return self.ds_shape.numel()

    @property
    def ds_status(self: Any) -> ZeroParamStatus:
        is_there = self.shape == self.ds_shape
        return ZeroParamStatus.AVAILABLE if is_there else ZeroParamStatus.NOT_AVAILABLE

    @property
    def ds_tensor(self: Any) -> Tensor:
        """This rank's share. With an engine it is a copy, and ranks' shares differ in size."""
        record: Record = self._zerod_record()
        if record.owner:
            return engine_of(self).get_piece(self, "value").to(self.dtype)
        if record.shard is not None:
            return record.shard
        world = process.world()  # It is new, and Init has yet to shard it.
        share: Tensor = self.detach().flatten().tensor_split(world.size)[world.rank]
        return share

    @property
    def ds_persist(self: Any) -> bool:
        owner = owner_of(self)
        return owner is not None and not owner.engine.is_sharded(self)

    @property
    def ds_active_sub_modules(self) -> set[int]:
        self._zerod_record()
        return set()

    def partition_numel(self) -> int:
        return -(-self.ds_numel // process.world().size)


@functools.cache
def _with_attributes(base: type) -> type:
    return type(base.__name__, (base, Stage3Attributes), {})
