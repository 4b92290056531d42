"""The options of a search for a circuit of edges."""

from dataclasses import dataclass

from lesion.methods.common.declaring import Option, choice, count, number, refuse_if, switch
from lesion.methods.common.options import PromptOptions

LEARNED, INTEGRATED, PLAIN = "learned", "eap-ig", "eap"
_STEPS = 5


@dataclass(kw_only=True)
class CircuitOptions(PromptOptions):
    """Find a circuit of edges, starting from EAP-IG. The edges that back it up are found too."""

    command, function = "circuit", "find_circuit"
    tables = ("edges", "curve", "backups", "prompts")

    method: Option[str] = choice(
        LEARNED,
        (LEARNED, INTEGRATED, PLAIN),
        "How to rank the edges: by a mask trained from EAP-IG's scores, by those scores, or by EAP's.",
    )
    edges: Option[int | None] = count(None, "The circuit's size. By default the smallest that is faithful.")
    steps: Option[int | None] = count(None, f"Steps of integrated gradients. By default {_STEPS}.", most=100)
    backups: Option[bool] = switch(True, "Look for edges that take over when a unit is ablated.")
    holdout: Option[float] = number(
        0.25, "The share of prompts, or of templates, on which to measure the circuits.", least=0, below=1
    )

    def check(self) -> None:
        refuse_if(self.method == PLAIN and self.steps, "EAP takes no --steps. Leave it out, or use eap-ig.")
        self.steps = None if self.method == PLAIN else self.steps or _STEPS

    def other_files(self) -> list[str]:
        return ["circuit.json", "circuit.svg"]
