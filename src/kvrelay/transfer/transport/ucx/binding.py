"""The part of UCX's public header, ucp/api/ucp.h, that kvrelay uses.

A call reads only the fields that a structure's mask names, so these serve every UCX from 1.19 on.
A test compares them with the header.
"""

import ctypes
import functools
import os
from ctypes import c_char, c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.environment import set_ucx_defaults

OLDEST_VERSION = 1, 19

UCS_INPROGRESS = 1
UCS_THREAD_MODE_SERIALIZED = 1
UCS_MEMORY_TYPE_HOST = 0
UCS_MEMORY_TYPE_CUDA = 1
UCP_FEATURE_RMA = 1 << 1
UCP_FEATURE_WAKEUP = 1 << 4
UCP_ERR_HANDLING_MODE_PEER = 1
UCP_EP_CLOSE_FLAG_FORCE = 1 << 0
UCP_PARAM_FIELD_FEATURES = 1 << 0
UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5
UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0
UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1
UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0
UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1
UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2
UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3
UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0
UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1
UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4
UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1
UCP_OP_ATTR_FIELD_FLAGS = 1 << 4
UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6
UCP_OP_ATTR_FIELD_MEMH = 1 << 8

ErrorCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)
_SocketAddress = c_uint64 * 16  # struct sockaddr_storage


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


# Each ends with the last field that is used here.
Params = _struct(
    "ucp_params_t",
    field_mask=c_uint64,
    features=c_uint64,
    request_size=c_size_t,
    request_init=c_void_p,
    request_cleanup=c_void_p,
    tag_sender_mask=c_uint64,
    mt_workers_shared=c_int,
)
WorkerParams = _struct("ucp_worker_params_t", field_mask=c_uint64, thread_mode=c_int)
WorkerAttributes = _struct(
    "ucp_worker_attr_t",
    field_mask=c_uint64,
    thread_mode=c_int,
    address_flags=c_uint,
    address=c_void_p,
    address_length=c_size_t,
)
ErrorHandler = _struct("ucp_err_handler_t", cb=ErrorCallback, arg=c_void_p)
EndpointParams = _struct(
    "ucp_ep_params_t",
    field_mask=c_uint64,
    address=c_char_p,
    err_mode=c_int,
    err_handler=ErrorHandler,
)
TransportEntry = _struct("ucp_transport_entry_t", transport_name=c_char_p, device_name=c_char_p)
Transports = _struct(
    "ucp_transports_t",
    entries=ctypes.POINTER(TransportEntry),
    num_entries=c_uint,
    entry_size=c_size_t,
)
EndpointAttributes = _struct(
    "ucp_ep_attr_t",
    field_mask=c_uint64,
    name=c_char * 32,
    local_sockaddr=_SocketAddress,
    remote_sockaddr=_SocketAddress,
    transports=Transports,
)
MapParams = _struct(
    "ucp_mem_map_params_t",
    field_mask=c_uint64,
    address=c_void_p,
    length=c_size_t,
    flags=c_uint,
    prot=c_uint,
    memory_type=c_int,
)
RequestParams = _struct(
    "ucp_request_param_t",
    op_attr_mask=c_uint,
    flags=c_uint,
    request=c_void_p,
    cb=c_void_p,
    datatype=c_uint64,
    user_data=c_void_p,
    reply_buffer=c_void_p,
    memory_type=c_int,
    recv_info=c_void_p,
    memh=c_void_p,
)

_STATUS = c_int8
_REQUEST = c_ssize_t  # ucs_status_ptr_t: a request, 0 if it is done, or a status below 0
# Each with its result and its number of arguments, which are all pointers or integers.
_FUNCTIONS = {
    "ucp_get_version": (None, 3),
    "ucp_config_read": (_STATUS, 3),
    "ucp_config_modify": (_STATUS, 3),
    "ucp_config_release": (None, 1),
    "ucp_init_version": (_STATUS, 5),
    "ucp_context_print_info": (None, 2),
    "ucp_mem_map": (_STATUS, 3),
    "ucp_mem_unmap": (_STATUS, 2),
    "ucp_rkey_pack": (_STATUS, 4),
    "ucp_rkey_buffer_release": (None, 1),
    "ucp_worker_create": (_STATUS, 3),
    "ucp_worker_query": (_STATUS, 2),
    "ucp_worker_release_address": (None, 2),
    "ucp_worker_progress": (c_uint, 1),
    "ucp_worker_get_efd": (_STATUS, 2),
    "ucp_worker_arm": (_STATUS, 1),
    "ucp_worker_signal": (_STATUS, 1),
    "ucp_worker_destroy": (None, 1),
    "ucp_ep_create": (_STATUS, 3),
    "ucp_ep_query": (_STATUS, 2),
    "ucp_ep_rkey_unpack": (_STATUS, 3),
    "ucp_ep_close_nbx": (_REQUEST, 2),
    "ucp_rkey_destroy": (None, 1),
    "ucs_status_string": (c_char_p, 1),
}
# These return at once, so they keep the GIL: passing it on would cost more than they do.
_QUICK_FUNCTIONS = {
    "ucp_get_nbx": (_REQUEST, 6),
    "ucp_ep_flush_nbx": (_REQUEST, 2),
    "ucp_request_check_status": (_STATUS, 1),
    "ucp_request_free": (None, 1),
}


class Library:
    """UCX's functions, as attributes."""

    def __init__(self, library: ctypes.CDLL) -> None:
        for table, kind in (_FUNCTIONS, ctypes.CFUNCTYPE), (_QUICK_FUNCTIONS, ctypes.PYFUNCTYPE):
            for name, (result, arguments) in table.items():
                setattr(self, name, kind(result, *[c_void_p] * arguments)((name, library)))
        parts = c_uint(), c_uint(), c_uint()
        self.ucp_get_version(*map(ctypes.byref, parts))
        self.version = tuple(part.value for part in parts)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def check(self, status: int, doing: str) -> None:
        if status < 0:
            raise TransferError(f"UCX cannot {doing}: {self.ucs_status_string(status).decode()}")


@functools.cache
def load() -> Library:
    """The wheel's UCX, or the system's if the variable that the wheel defines asks for that."""
    set_ucx_defaults()
    try:
        if os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false").lower() == "false":
            import libucx

            libucx.load_library()
        # Not through the wheel's loader, which would take its own UCX in silence if this fails.
        library = Library(ctypes.CDLL("libucp.so.0"))
    except (ImportError, OSError, AttributeError) as error:
        raise TransferError(f"UCX does not load: {error}") from None
    if library.version < OLDEST_VERSION:
        raise TransferError(
            "UCX {}.{} is older than {}.{}".format(*library.version[:2], *OLDEST_VERSION)
        )
    return library
