"""The weights of one model in a checkpoint of `rt.save`."""

from typing import Any, NamedTuple

from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.tensor_files import Stored


class Saved(NamedTuple):
    tensors: dict[str, Stored]
    left_out: dict[str, Any]
    """The records of the frozen parameters that `frozen=False` did not save."""

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {key: record["shape"] for key, record in self.left_out.items()} | {
            key: list(stored.shape) for key, stored in self.tensors.items()
        }


def models_in(archive: Archive) -> list[Saved]:
    found = []
    for index in range(len(archive.shared()["models"])):
        state = archive.weights(index).items()
        tensors = {
            k: v for k, v in state if isinstance(v, Stored) and not k.endswith("_extra_state")
        }
        found.append(Saved(tensors, archive.left_out(index)))
    if not found:
        raise ValueError("This checkpoint holds no model.")
    return found


def with_average(model: Saved, averages: list[dict[str, Stored]]) -> Saved:
    fitting = [each for each in averages if each and each.keys() <= model.tensors.keys()]
    if len(fitting) != 1:
        raise ValueError(
            f"The checkpoint has {len(fitting)} averages of this model, and not one. Load it, and "
            "call rt.export inside average.applied()."
        )
    means = {model.tensors[key]: mean for key, mean in fitting[0].items()}  # for tied names too
    return model._replace(tensors={key: means.get(t, t) for key, t in model.tensors.items()})
