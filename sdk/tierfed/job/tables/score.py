"""The `[score]` table: HeteRo-Select's score of a device."""

from typing import Annotated

from pydantic import Field

from tierfed.job.fields import BelowOne, NonNegative, Number, Share, Table


class ScoreTable(Table):
    """The `[score]` table sets the terms of HeteRo-Select's score of a device, and what follows that score."""

    loss: NonNegative = 1.0
    """The weight of a device's loss in HeteRo-Select's score."""
    diversity: NonNegative = 0.3
    """The weight of how far a device's last update points from the fleet's recent direction."""
    fairness: NonNegative = 0.2
    """The weight of how seldom a device has been chosen."""
    staleness: NonNegative = 0.2
    """The weight of how long ago a device was last chosen."""
    speed: NonNegative = 0.0
    """The weight of how soon a device would end its task, against others of its tier. The paper has no such term."""
    poll: Annotated[int, Field(ge=0, le=1000), Number] = 0
    """Batches on which every eligible device takes the loss before each round. With 0, its last loss stands."""
    loss_cap: NonNegative = 3.0
    """A loss counts up to this many times its tier's median; 0 sets no limit."""
    temperature: Annotated[float, Field(ge=0.01), Number] = 1.0
    """A device's odds are `exp(score / temperature)`."""
    cooling: BelowOne = 0.5
    """The share by which the temperature has fallen in the last round."""
    energy: bool = True
    """The score's odds multiply the odds of `"battery"` selection, whose other rules hold too."""
    floor: Share = 0.05
    """The least score that counts toward a weight, a density or a learning rate."""
    density: bool = False
    """Each device's density is in proportion to its score."""
    lr: bool = False
    """Each device's learning rate is multiplied by 1 plus its score."""
