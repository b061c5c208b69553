"""Memory of reading and writing a sharded Hugging Face model, and the size of LoRA checkpoints."""

import argparse
import tempfile
from pathlib import Path

import huggingface_hub
import peft
import torch
import transformers

import halfstep
from halfstep._shards import local_part
from halfstep._text import table
from tools.benchmarks.checkpoint import extra_memory


def measure(source: str, folder: Path) -> dict[str, int]:
    rt = halfstep.Runtime("cpu-bf16", shard=True)
    config = transformers.AutoConfig.from_pretrained(source)

    def build() -> torch.nn.Module:
        with halfstep.empty_weights():
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    model = rt.prepare(build())
    found = {
        "the shard, in fp32": sum(local_part(p).nbytes for p in model.parameters()),
        "load_weights adds": extra_memory(lambda: rt.load_weights(model, source)),
        "export adds": extra_memory(lambda: rt.export(model, folder / "model.safetensors")),
        "save_pretrained adds": extra_memory(lambda: model.save_pretrained(folder, dtype="bf16")),
    }
    rt.release(model)
    model = rt.prepare(peft.get_peft_model(build().bfloat16(), peft.LoraConfig()))
    rt.load_weights(model, source)
    for frozen in True, False:
        files = rt.save(folder / "run", keep=1, frozen=frozen).iterdir()
        found[f"a LoRA checkpoint, {frozen=}"] = sum(path.stat().st_size for path in files)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    needed = ["config.json", "model*.safetensors*"]
    source = huggingface_hub.snapshot_download(args.model, allow_patterns=needed)
    with tempfile.TemporaryDirectory() as folder:
        ranks = halfstep.launch(measure, args.ranks, (source, Path(folder)))
    rows = [[key, *(f"{each[key] / 1e6:.1f} MB" for each in ranks)] for key in ranks[0]]
    print(table([["", *(f"rank {rank}" for rank in range(args.ranks))], *rows]))


if __name__ == "__main__":
    main()
