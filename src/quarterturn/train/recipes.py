"""Training recipes."""

from dataclasses import dataclass, replace

from quarterturn.errors import InputError, require_choice
from quarterturn.objectives.rotation import ROTATION_RULES
from quarterturn.settings import require_integer, require_rate


@dataclass(frozen=True)
class Recipe:
    """How to train. `drops` are the shares of the run after which the rate falls tenfold;
    with none, it falls linearly to zero. `rotation` is "rand", "expand", a fixed turn or "none".
    `filter_norm` is the size at which Muon holds convolutions. A norm follows each, so it leaves the
    trained function alone, but larger weights are moved less by a test-time step. `pairing`
    weights adversarial logit pairing.
    """

    epochs: int
    batch_size: int
    optimizer: str
    lr: float
    weight_decay: float
    rotation: str | int
    drops: tuple[float, ...] = ()
    filter_norm: float = 1.0
    pairing: float = 0.0

    def __post_init__(self) -> None:
        require_integer("epochs", self.epochs, 1)
        require_integer("batch_size", self.batch_size, 1)
        require_choice("optimizer", self.optimizer, ("sgd", "muon", "adam"))
        require_rate("lr", self.lr)
        require_rate("weight_decay", self.weight_decay)
        require_rate("pairing", self.pairing)
        require_rate("filter_norm", self.filter_norm)
        if self.filter_norm == 0:
            raise InputError("filter_norm must be above 0")
        require_choice("rotation", self.rotation, (*ROTATION_RULES, "none"))
        if not isinstance(self.drops, tuple | list):
            raise InputError(f"drops must be a list such as [0.5,0.8], not {self.drops!r}")
        for share in self.drops:
            require_rate("each of drops", share)
            if share >= 1:
                raise InputError(f"drops are shares of the run, such as [0.5,0.8], not epochs like {share}")

    def rate_factor(self, step: int, steps: int) -> float:
        if self.drops:
            return 0.1 ** sum(step >= round(share * steps) for share in self.drops)
        return 1 - step / steps


PAPER = Recipe(150, 128, "sgd", 0.1, 5e-4, "expand", (75 / 150, 125 / 150))
PAPER_BATCH_NORM = replace(PAPER, epochs=75, drops=(50 / 75, 65 / 75))
PAPER_IMAGENET = Recipe(90, 256, "sgd", 0.1, 1e-4, "rand", (30 / 90, 60 / 90))
# Muon, and one turn a picture: about a sixth of the paper's work. Its filter norm makes the
# paper's test-time rate about as strong as it is on a network trained by SGD.
FAST = Recipe(60, 96, "muon", 0.025, 0.01, "rand", filter_norm=2.0)
FINETUNE = Recipe(2, 32, "adam", 5e-5, 0.0, "rand")
# For a rotation branch alone; `attach` sets the number of steps.
SMALL_BRANCH = Recipe(1, 64, "adam", 3e-3, 0.01, "rand")
LARGE_BRANCH = Recipe(1, 32, "adam", 5e-4, 0.01, "rand")

RECIPES = {
    "fast": FAST,
    "paper": PAPER,
    "paper-imagenet": PAPER_IMAGENET,
    "classifier": replace(FAST, rotation="none"),
    "alp": replace(FAST, rotation="none", pairing=1.0),
    "finetune": FINETUNE,
}
