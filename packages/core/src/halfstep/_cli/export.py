"""Write a checkpoint's weights as a safetensors file, with no model code."""

import argparse
import sys

from halfstep._arguments import local_path
from halfstep._checkpoint.all_ranks import AllRanks
from halfstep._checkpoint.archive import Archive
from halfstep._checkpoint.opening import with_newest
from halfstep._checkpoint.tensor_files import WEIGHT_CODES
from halfstep._errors import CheckpointError
from halfstep._text import printable, some
from halfstep._weights.saved import Saved, models_in, with_average
from halfstep._weights.writing import write_stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a run folder for its newest")
    parser.add_argument("out", help="the file to write, such as model.safetensors")
    parser.add_argument("--model", type=int, metavar="N", help="which of several, counted from 0")
    parser.add_argument(
        "--average", action="store_true", help="its moving average, from rt.average"
    )


def run(args: argparse.Namespace) -> int:
    source, out = local_path(args.checkpoint), local_path(args.out)

    def export(archive: Archive) -> Saved:
        models = models_in(archive)
        index = 0 if args.model is None and len(models) == 1 else args.model
        if index not in range(len(models)):
            raise ValueError(
                f"The checkpoint holds {archive.manifest.about.get('models')}. Choose with "
                f"--model, from 0 to {len(models) - 1}."
            )
        saved = models[index]
        saved = with_average(saved, archive.shared()["averages"]) if args.average else saved
        if odd := [
            k for k, t in saved.tensors.items() if not t.is_plain or t.dtype not in WEIGHT_CODES
        ]:
            raise ValueError(
                f"safetensors cannot hold {some(odd, 5)}. Use rt.load, and convert them."
            )
        if out.resolve().parent == archive.folder.resolve():
            raise ValueError("That file would be inside the checkpoint. Write it elsewhere.")
        write_stored(saved.tensors, out)
        print(printable(f"Wrote {len(saved.tensors)} tensors of {archive.folder.name} to {out}."))
        return saved

    if (saved := with_newest(AllRanks(None), source, export, set())) is None:
        raise CheckpointError(f"There is no checkpoint in {printable(source)}.")
    if saved.left_out:
        note = f"It was saved with frozen=False, so the file lacks {some(saved.left_out, 3)}."
        print(printable(note), file=sys.stderr)
    return 0
