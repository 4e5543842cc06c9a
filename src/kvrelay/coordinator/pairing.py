"""Which ctx can hand off to which gen."""

from dataclasses import dataclass, field

from kvrelay.coordinator.members import ROLES, Member
from kvrelay.core.config import Role


@dataclass
class Pairing:
    """The serving workers that have a partner, at one moment."""

    paired: dict[Role, list[Member]] = field(default_factory=lambda: {"ctx": [], "gen": []})
    partners: dict[Member, list[Member]] = field(default_factory=dict)
    unpaired: dict[Member, str] = field(default_factory=dict)  # and the field that differs
    gens: list[Member] = field(default_factory=list)  # those that may serve a request whole
    loners: list[Member] = field(default_factory=list)  # of those, unpaired only by their weights
    misfits: list[Member] = field(default_factory=list)  # gens that must not, given their settings
    paused_gens: list[Member] = field(default_factory=list)
    lenders: list[Member] = field(default_factory=list)  # of cached prefixes, draining or not
    expects_worker: bool = False  # one is paused, or is so new that nothing is known of it
    problem: str | None = None  # why nothing can be served now
    max_seq_len: int = 0

    @classmethod
    def of(cls, members: list[Member], model: str | None = None) -> "Pairing":
        """Among those that have `model`, if one is named."""
        pairing = cls(expects_worker=any(member.is_new for member in members))
        live = [member for member in members if member.state in ("serving", "paused")]
        members = [member for member in members if model is None or model in member.models]
        serving = [member for member in members if member.state == "serving"]
        pairing._pair(serving, model)
        pairing._sort_gens(live, model)
        pairing.max_seq_len = max((m.status.max_seq_len for m in serving), default=0)
        pairing.lenders = [
            m for m in members if m.status.lends_prefixes and m.state in ("serving", "draining")
        ]
        if not (pairing.partners or pairing.loners):
            missing = [role for role in ROLES if all(m.role != role for m in serving)]
            mismatch = next(iter(pairing.unpaired.values()), None)
            lack = f"no live {' or '.join(missing)} worker" + (f" has {model}" if model else "")
            pairing.problem = mismatch or lack
        return pairing

    def _pair(self, serving: list[Member], model: str | None) -> None:
        kinds: dict[Member, dict[Role, list[Member]]] = {}  # by the first of each kind
        for member in serving:
            first = next((other for other in kinds if not member.mismatch(other, model)), member)
            kinds.setdefault(first, {"ctx": [], "gen": []})[member.role].append(member)
        for kind in kinds.values():
            for member in kind["ctx"] + kind["gen"]:
                if partners := kind["gen" if member.role == "ctx" else "ctx"]:
                    self.paired[member.role].append(member)
                    self.partners[member] = partners
                elif other := next((m for m in serving if m.role != member.role), None):
                    self.unpaired[member] = (
                        f"{member.client.name} cannot pair with {other.client.name}: "
                        f"{member.mismatch(other, model)}"
                    )

    def _sort_gens(self, live: list[Member], model: str | None) -> None:
        """A gen whose settings suit no ctx would give other answers, so it is the last resort."""
        ctxs, gens = ([member for member in live if member.role == role] for role in ROLES)

        def suits_a_ctx(gen: Member) -> bool:
            same_model = (ctx for ctx in ctxs if ctx.base_model == gen.base_model)
            return gen in self.partners or not all(map(gen.lasting_mismatch, same_model))

        gens = [gen for gen in gens if model is None or model in gen.models]
        suited = list(filter(suits_a_ctx, gens))
        self.misfits = [gen for gen in gens if gen not in suited] if suited else []
        self.gens = [gen for gen in suited or gens if gen.state == "serving"]
        self.paused_gens = [gen for gen in suited or gens if gen.state == "paused"]
        self.loners = [gen for gen in self.gens if gen not in self.partners] if suited else []
        self.expects_worker |= bool(self.paused_gens)
