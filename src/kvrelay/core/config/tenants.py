"""The settings of one of the teams that share a cluster. docs/tenants.md says what each does."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.core.layout import Positive

OPERATOR = "operator"  # the tenant of a request that bears KVRELAY_API_KEY or the secret
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # the lower, the more urgent

_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class TenantConfig(Struct, kw_only=True):
    api_key_env: str | list[str] | None = None
    api_key_file: str | list[str] | None = None
    weight: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    priority: Priority = 0
    max_concurrent_requests: Positive | None = None

    def __post_init__(self) -> None:
        if not (self.api_key_env or self.api_key_file):
            raise ValueError("a tenant needs api_key_env or api_key_file")


def check_tenant_names(names: Iterable[str]) -> None:
    for name in names:
        if name == OPERATOR:
            raise ValueError(f"tenants.{name} is the tenant of KVRELAY_API_KEY: pick another name")
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} is no name for a tenant: begin with a letter or a digit, and use up to "
                "64 of A-Z, a-z, 0-9, `_`, `.` and `-`"
            )
