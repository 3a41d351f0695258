from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Answer(_message.Message):
    __slots__ = ["instance", "value"]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    instance: int
    value: Value
    def __init__(self, instance: _Optional[int] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ["arguments", "assign", "instance", "name"]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    arguments: Value
    assign: Value
    instance: int
    name: str
    def __init__(self, instance: _Optional[int] = ..., name: _Optional[str] = ..., arguments: _Optional[_Union[Value, _Mapping]] = ..., assign: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ["client", "priority", "wanted"]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    client: str
    priority: bool
    wanted: int
    def __init__(self, client: _Optional[str] = ..., wanted: _Optional[int] = ..., priority: bool = ...) -> None: ...

class DataPort(_message.Message):
    __slots__ = ["key", "port", "ticket"]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    key: str
    port: int
    ticket: bytes
    def __init__(self, port: _Optional[int] = ..., key: _Optional[str] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ["has_action_masks", "load", "max_episode_steps", "metadata", "name", "per_process", "process_memory_bytes", "protocol_version", "recycle_after", "render_mode", "spaces", "takes_any_form"]
    HAS_ACTION_MASKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    MAX_EPISODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PER_PROCESS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    RECYCLE_AFTER_FIELD_NUMBER: _ClassVar[int]
    RENDER_MODE_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    TAKES_ANY_FORM_FIELD_NUMBER: _ClassVar[int]
    has_action_masks: bool
    load: Load
    max_episode_steps: int
    metadata: Value
    name: str
    per_process: int
    process_memory_bytes: int
    protocol_version: int
    recycle_after: int
    render_mode: str
    spaces: Spaces
    takes_any_form: bool
    def __init__(self, protocol_version: _Optional[int] = ..., name: _Optional[str] = ..., spaces: _Optional[_Union[Spaces, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., takes_any_form: bool = ..., metadata: _Optional[_Union[Value, _Mapping]] = ..., render_mode: _Optional[str] = ..., max_episode_steps: _Optional[int] = ..., recycle_after: _Optional[int] = ..., process_memory_bytes: _Optional[int] = ..., per_process: _Optional[int] = ..., has_action_masks: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ["cause", "instance", "message"]
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    CANNOT_START: Failure.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    CRASHED: Failure.Cause
    FULL: Failure.Cause
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    INVALID: Failure.Cause
    LOST: Failure.Cause
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RAISED: Failure.Cause
    cause: Failure.Cause
    instance: int
    message: str
    def __init__(self, instance: _Optional[int] = ..., cause: _Optional[_Union[Failure.Cause, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Form(_message.Message):
    __slots__ = ["dtype", "items", "keys", "kind", "length", "shape"]
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    ARRAY: Form.Kind
    BIG_INT: Form.Kind
    BOOL: Form.Kind
    BYTES: Form.Kind
    DICT: Form.Kind
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLOAT: Form.Kind
    GRAPH: Form.Kind
    INT: Form.Kind
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    LIST: Form.Kind
    NONE: Form.Kind
    SCALAR: Form.Kind
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRING: Form.Kind
    TUPLE: Form.Kind
    dtype: str
    items: _containers.RepeatedCompositeFieldContainer[Form]
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    kind: Form.Kind
    length: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[Form.Kind, str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., length: _Optional[int] = ..., items: _Optional[_Iterable[_Union[Form, _Mapping]]] = ..., keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ["claims", "data_port", "held", "idle_seconds", "load", "port", "running_seconds", "tracks_calls", "unclaimed"]
    class IdleSecondsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    class RunningSecondsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    RUNNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRACKS_CALLS_FIELD_NUMBER: _ClassVar[int]
    UNCLAIMED_FIELD_NUMBER: _ClassVar[int]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    data_port: DataPort
    held: int
    idle_seconds: _containers.ScalarMap[int, float]
    load: Load
    port: int
    running_seconds: _containers.ScalarMap[int, float]
    tracks_calls: bool
    unclaimed: int
    def __init__(self, load: _Optional[_Union[Load, _Mapping]] = ..., held: _Optional[int] = ..., idle_seconds: _Optional[_Mapping[int, float]] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., unclaimed: _Optional[int] = ..., port: _Optional[int] = ..., data_port: _Optional[_Union[DataPort, _Mapping]] = ..., running_seconds: _Optional[_Mapping[int, float]] = ..., tracks_calls: bool = ...) -> None: ...

class Key(_message.Message):
    __slots__ = ["name", "number"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    name: str
    number: int
    def __init__(self, name: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ["capacity", "draining", "used"]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    capacity: int
    draining: bool
    used: int
    def __init__(self, capacity: _Optional[int] = ..., used: _Optional[int] = ..., draining: bool = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ["accepts_lz4", "global_seed", "instance", "region", "setup", "wants_masks", "wants_ticket"]
    ACCEPTS_LZ4_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SEED_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    WANTS_MASKS_FIELD_NUMBER: _ClassVar[int]
    WANTS_TICKET_FIELD_NUMBER: _ClassVar[int]
    accepts_lz4: bool
    global_seed: int
    instance: int
    region: Region
    setup: Setup
    wants_masks: bool
    wants_ticket: bool
    def __init__(self, instance: _Optional[int] = ..., setup: _Optional[_Union[Setup, _Mapping]] = ..., accepts_lz4: bool = ..., wants_masks: bool = ..., global_seed: _Optional[int] = ..., region: _Optional[_Union[Region, _Mapping]] = ..., wants_ticket: bool = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ["description", "instance", "maps_region", "ticket", "worker"]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    MAPS_REGION_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    description: Description
    instance: int
    maps_region: bool
    ticket: bytes
    worker: int
    def __init__(self, instance: _Optional[int] = ..., description: _Optional[_Union[Description, _Mapping]] = ..., worker: _Optional[int] = ..., ticket: _Optional[bytes] = ..., maps_region: bool = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ["half_bytes", "key", "offset", "path", "starts_in_second_half"]
    HALF_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    STARTS_IN_SECOND_HALF_FIELD_NUMBER: _ClassVar[int]
    half_bytes: int
    key: str
    offset: int
    path: str
    starts_in_second_half: bool
    def __init__(self, path: _Optional[str] = ..., key: _Optional[str] = ..., offset: _Optional[int] = ..., half_bytes: _Optional[int] = ..., starts_in_second_half: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ["answers", "closed", "ended_workers", "failures", "heartbeat", "notices", "opened", "results", "rows"]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    ENDED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    closed: _containers.RepeatedScalarFieldContainer[int]
    ended_workers: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    heartbeat: Heartbeat
    notices: _containers.RepeatedScalarFieldContainer[str]
    opened: _containers.RepeatedCompositeFieldContainer[Opened]
    results: _containers.RepeatedCompositeFieldContainer[Results]
    rows: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, rows: _Optional[_Iterable[bytes]] = ..., results: _Optional[_Iterable[_Union[Results, _Mapping]]] = ..., opened: _Optional[_Iterable[_Union[Opened, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., closed: _Optional[_Iterable[int]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., notices: _Optional[_Iterable[str]] = ..., ended_workers: _Optional[_Iterable[int]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ["calls", "claim", "closes", "kills", "opens", "resets", "steps"]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    CLOSES_FIELD_NUMBER: _ClassVar[int]
    KILLS_FIELD_NUMBER: _ClassVar[int]
    OPENS_FIELD_NUMBER: _ClassVar[int]
    RESETS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    claim: Claim
    closes: _containers.RepeatedScalarFieldContainer[int]
    kills: _containers.RepeatedScalarFieldContainer[int]
    opens: _containers.RepeatedCompositeFieldContainer[Open]
    resets: _containers.RepeatedCompositeFieldContainer[Reset]
    steps: _containers.RepeatedCompositeFieldContainer[Steps]
    def __init__(self, closes: _Optional[_Iterable[int]] = ..., kills: _Optional[_Iterable[int]] = ..., opens: _Optional[_Iterable[_Union[Open, _Mapping]]] = ..., resets: _Optional[_Iterable[_Union[Reset, _Mapping]]] = ..., steps: _Optional[_Iterable[_Union[Steps, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ...) -> None: ...

class Reset(_message.Message):
    __slots__ = ["instance", "options", "seed"]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    instance: int
    options: Value
    seed: int
    def __init__(self, instance: _Optional[int] = ..., seed: _Optional[int] = ..., options: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ["cpu_seconds", "form", "has_written", "instances", "lz4", "region_offset", "reset", "seconds"]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    HAS_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    LZ4_FIELD_NUMBER: _ClassVar[int]
    REGION_OFFSET_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    cpu_seconds: float
    form: bytes
    has_written: bool
    instances: _containers.RepeatedScalarFieldContainer[int]
    lz4: bool
    region_offset: int
    reset: bool
    seconds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, instances: _Optional[_Iterable[int]] = ..., form: _Optional[bytes] = ..., reset: bool = ..., seconds: _Optional[_Iterable[float]] = ..., lz4: bool = ..., cpu_seconds: _Optional[float] = ..., region_offset: _Optional[int] = ..., has_written: bool = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ["init", "render_mode"]
    INIT_FIELD_NUMBER: _ClassVar[int]
    RENDER_MODE_FIELD_NUMBER: _ClassVar[int]
    init: Value
    render_mode: str
    def __init__(self, init: _Optional[_Union[Value, _Mapping]] = ..., render_mode: _Optional[str] = ...) -> None: ...

class Space(_message.Message):
    __slots__ = ["box", "dict", "discrete", "graph", "multi_binary", "multi_discrete", "one_of", "opaque", "sequence", "text", "tuple"]
    class Box(_message.Message):
        __slots__ = ["dtype", "high", "low", "shape", "unbounded_above", "unbounded_below"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        LOW_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        UNBOUNDED_ABOVE_FIELD_NUMBER: _ClassVar[int]
        UNBOUNDED_BELOW_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        high: bytes
        low: bytes
        shape: _containers.RepeatedScalarFieldContainer[int]
        unbounded_above: bytes
        unbounded_below: bytes
        def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., low: _Optional[bytes] = ..., high: _Optional[bytes] = ..., unbounded_below: _Optional[bytes] = ..., unbounded_above: _Optional[bytes] = ...) -> None: ...
    class Discrete(_message.Message):
        __slots__ = ["dtype", "n", "start"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        N_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        n: int
        start: int
        def __init__(self, n: _Optional[int] = ..., start: _Optional[int] = ..., dtype: _Optional[str] = ...) -> None: ...
    class Group(_message.Message):
        __slots__ = ["keys", "spaces", "stack"]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        SPACES_FIELD_NUMBER: _ClassVar[int]
        STACK_FIELD_NUMBER: _ClassVar[int]
        keys: _containers.RepeatedCompositeFieldContainer[Key]
        spaces: _containers.RepeatedCompositeFieldContainer[Space]
        stack: bool
        def __init__(self, spaces: _Optional[_Iterable[_Union[Space, _Mapping]]] = ..., keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ..., stack: bool = ...) -> None: ...
    class MultiBinary(_message.Message):
        __slots__ = ["given_as_shape", "shape"]
        GIVEN_AS_SHAPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        given_as_shape: bool
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, shape: _Optional[_Iterable[int]] = ..., given_as_shape: bool = ...) -> None: ...
    class MultiDiscrete(_message.Message):
        __slots__ = ["dtype", "n", "shape", "start"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        N_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        n: _containers.RepeatedScalarFieldContainer[int]
        shape: _containers.RepeatedScalarFieldContainer[int]
        start: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, shape: _Optional[_Iterable[int]] = ..., n: _Optional[_Iterable[int]] = ..., start: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...
    class Text(_message.Message):
        __slots__ = ["charset", "max_length", "min_length"]
        CHARSET_FIELD_NUMBER: _ClassVar[int]
        MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
        MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
        charset: str
        max_length: int
        min_length: int
        def __init__(self, min_length: _Optional[int] = ..., max_length: _Optional[int] = ..., charset: _Optional[str] = ...) -> None: ...
    BOX_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    DISCRETE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    MULTI_BINARY_FIELD_NUMBER: _ClassVar[int]
    MULTI_DISCRETE_FIELD_NUMBER: _ClassVar[int]
    ONE_OF_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    box: Space.Box
    dict: Space.Group
    discrete: Space.Discrete
    graph: Space.Group
    multi_binary: Space.MultiBinary
    multi_discrete: Space.MultiDiscrete
    one_of: Space.Group
    opaque: str
    sequence: Space.Group
    text: Space.Text
    tuple: Space.Group
    def __init__(self, box: _Optional[_Union[Space.Box, _Mapping]] = ..., discrete: _Optional[_Union[Space.Discrete, _Mapping]] = ..., multi_discrete: _Optional[_Union[Space.MultiDiscrete, _Mapping]] = ..., multi_binary: _Optional[_Union[Space.MultiBinary, _Mapping]] = ..., text: _Optional[_Union[Space.Text, _Mapping]] = ..., dict: _Optional[_Union[Space.Group, _Mapping]] = ..., tuple: _Optional[_Union[Space.Group, _Mapping]] = ..., sequence: _Optional[_Union[Space.Group, _Mapping]] = ..., graph: _Optional[_Union[Space.Group, _Mapping]] = ..., one_of: _Optional[_Union[Space.Group, _Mapping]] = ..., opaque: _Optional[str] = ...) -> None: ...

class Spaces(_message.Message):
    __slots__ = ["action", "multi_agent", "observation"]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    MULTI_AGENT_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    action: Space
    multi_agent: bool
    observation: Space
    def __init__(self, observation: _Optional[_Union[Space, _Mapping]] = ..., action: _Optional[_Union[Space, _Mapping]] = ..., multi_agent: bool = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ["faults", "load", "name", "recent_faults", "step_seconds_p50", "step_seconds_p90", "step_seconds_p99", "steps", "steps_per_second"]
    class Fault(_message.Message):
        __slots__ = ["cause", "instance", "message", "unix_time"]
        CAUSE_FIELD_NUMBER: _ClassVar[int]
        INSTANCE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        UNIX_TIME_FIELD_NUMBER: _ClassVar[int]
        cause: Failure.Cause
        instance: str
        message: str
        unix_time: float
        def __init__(self, unix_time: _Optional[float] = ..., instance: _Optional[str] = ..., cause: _Optional[_Union[Failure.Cause, str]] = ..., message: _Optional[str] = ...) -> None: ...
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECENT_FAULTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_P50_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_P90_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_P99_FIELD_NUMBER: _ClassVar[int]
    faults: int
    load: Load
    name: str
    recent_faults: _containers.RepeatedCompositeFieldContainer[Status.Fault]
    step_seconds_p50: float
    step_seconds_p90: float
    step_seconds_p99: float
    steps: int
    steps_per_second: float
    def __init__(self, name: _Optional[str] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., steps: _Optional[int] = ..., steps_per_second: _Optional[float] = ..., step_seconds_p50: _Optional[float] = ..., step_seconds_p90: _Optional[float] = ..., step_seconds_p99: _Optional[float] = ..., faults: _Optional[int] = ..., recent_faults: _Optional[_Iterable[_Union[Status.Fault, _Mapping]]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Steps(_message.Message):
    __slots__ = ["form", "instances", "rows"]
    FORM_FIELD_NUMBER: _ClassVar[int]
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    instances: _containers.RepeatedScalarFieldContainer[int]
    rows: bytes
    def __init__(self, instances: _Optional[_Iterable[int]] = ..., form: _Optional[bytes] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ["form", "row"]
    FORM_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    row: bytes
    def __init__(self, form: _Optional[bytes] = ..., row: _Optional[bytes] = ...) -> None: ...
