"""Which ctx can hand off to which gen."""

from dataclasses import dataclass, field

from kvrelay.coordinator.members import ROLES, Member
from kvrelay.core.config import Role


@dataclass
class Pairing:
    """The serving workers that have a partner, at one moment."""

    paired: dict[Role, list[Member]] = field(default_factory=lambda: {"ctx": [], "gen": []})
    gens: list[Member] = field(default_factory=list)  # all that serve, paired or not
    lenders: list[Member] = field(default_factory=list)  # of cached prefixes, draining or not
    partners: dict[Member, list[Member]] = field(default_factory=dict)
    unpaired: dict[Member, str] = field(default_factory=dict)  # and the field that differs
    problem: str | None = None  # why nothing can be served
    max_seq_len: int = 0

    @classmethod
    def of(cls, members: list[Member], model: str | None = None) -> "Pairing":
        """Among those that have `model`, if one is named."""
        members = [member for member in members if model is None or model in member.models]
        serving = [member for member in members if member.state == "serving"]
        kinds: dict[Member, dict[Role, list[Member]]] = {}  # by the first of each kind
        for member in serving:
            first = next((other for other in kinds if not member.mismatch(other, model)), member)
            kinds.setdefault(first, {"ctx": [], "gen": []})[member.role].append(member)

        pairing = cls(max_seq_len=max((m.status.max_seq_len for m in serving), default=0))
        pairing.gens = [member for member in serving if member.role == "gen"]
        pairing.lenders = [
            m for m in members if m.status.lends_prefixes and m.state in ("serving", "draining")
        ]
        for kind in kinds.values():
            for member in kind["ctx"] + kind["gen"]:
                if partners := kind["gen" if member.role == "ctx" else "ctx"]:
                    pairing.paired[member.role].append(member)
                    pairing.partners[member] = partners
                elif other := next((m for m in serving if m.role != member.role), None):
                    pairing.unpaired[member] = (
                        f"{member.client.name} cannot pair with {other.client.name}: "
                        f"{member.mismatch(other, model)}"
                    )
        if not pairing.partners:
            missing = [role for role in ROLES if all(m.role != role for m in serving)]
            mismatch = next(iter(pairing.unpaired.values()), None)
            lack = f"no live {' or '.join(missing)} worker" + (f" has {model}" if model else "")
            pairing.problem = mismatch or lack
        return pairing
