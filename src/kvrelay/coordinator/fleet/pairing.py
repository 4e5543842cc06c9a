"""Which ctx can hand off to which gen."""

from dataclasses import dataclass, field
from itertools import combinations

from kvrelay.coordinator.fleet.members import Member
from kvrelay.core.config import ROLES, Role
from kvrelay.core.errors import Unavailable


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
    # Under flexible roles, the workers that match each other. KV is handed only down a line.
    lines: list[list[Member]] = field(default_factory=list)
    why_whole: str | None = None  # under flexible roles, why no request can be split now
    expects_worker: bool = False  # one is paused, or is so new that nothing is known of it
    problem: str | None = None  # why nothing can be served now

    @classmethod
    def of(
        cls, members: list[Member], model: str | None = None, is_flexible: bool = False
    ) -> "Pairing":
        """Among those that have `model`, if one is named."""
        pairing = cls(expects_worker=any(member.is_new for member in members))
        ctxs = [member for member in members if member.role == "ctx"]
        members = [member for member in members if model is None or model in member.models]
        serving = [member for member in members if member.state == "serving"]
        kinds = pairing._pair(serving, model)
        pairing._sort_gens([m for m in members if m.role == "gen" and _is_live(m)], ctxs)
        pairing.lenders = [
            m for m in members if m.status.lends_prefixes and m.state in ("serving", "draining")
        ]
        if not (pairing.partners or pairing.loners):
            missing = [role for role in ROLES if all(m.role != role for m in serving)]
            mismatch = next(iter(pairing.unpaired.values()), None)
            lack = f"no live {' or '.join(missing)} worker" + (f" has {model}" if model else "")
            pairing.problem = mismatch or lack
        if is_flexible:
            pairing._free_roles(members, kinds)
        return pairing

    def live_gens(self) -> list[Member]:
        """The least busy first, and the paused ones last. It raises if there is none."""
        if not (self.gens or self.paused_gens):
            raise Unavailable(self.problem)
        return sorted(self.gens, key=lambda gen: gen.requests) + self.paused_gens

    def _pair(self, serving: list[Member], model: str | None) -> list[list[Member]]:
        """Returns the groups of workers that match each other."""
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
        return [kind["ctx"] + kind["gen"] for kind in kinds.values()]

    def _free_roles(self, members: list[Member], kinds: list[list[Member]]) -> None:
        """A ctx decodes too, unless it would give other answers than the gens, or shorter ones."""
        gens = self.gens + self.paused_gens
        longest = min((gen.longest for gen in gens), default=0)
        for ctx in (m for m in members if m.role == "ctx" and "gen" in m.roles and _is_live(m)):
            if gens and not _suits(ctx, gens):
                self.misfits.append(ctx)
            elif ctx.longest >= longest:
                (self.gens if ctx.state == "serving" else self.paused_gens).append(ctx)
        self.expects_worker |= bool(self.paused_gens)
        fit = ([worker for worker in kind if worker not in self.misfits] for kind in kinds)
        self.lines = [sorted(kind, key=lambda m: m.place) for kind in fit if kind]
        if self.gens:
            pairs = (pair for line in self.lines for pair in combinations(line, 2))
            if not any("ctx" in first.roles and second in self.gens for first, second in pairs):
                self.why_whole = self.problem or "no two live workers match"
            self.problem = None

    def _sort_gens(self, gens: list[Member], ctxs: list[Member]) -> None:
        """A gen whose settings suit no ctx would give other answers, so it is the last resort."""
        live = list(filter(_is_live, ctxs))
        suited = [gen for gen in gens if gen in self.partners or _suits(gen, live or ctxs)] or gens
        self.misfits = [gen for gen in gens if gen not in suited]
        self.gens = [gen for gen in suited if gen.state == "serving"]
        self.paused_gens = [gen for gen in suited if gen.state == "paused"]
        self.loners = [gen for gen in self.gens if gen not in self.partners and _suits(gen, live)]
        self.expects_worker |= bool(self.paused_gens)


def _is_live(member: Member) -> bool:
    return member.state in ("serving", "paused")


def _suits(gen: Member, ctxs: list[Member]) -> bool:
    """Whether it would pair with one of them, given the same weights."""
    return any(ctx.base_model == gen.base_model and not gen.lasting_mismatch(ctx) for ctx in ctxs)
