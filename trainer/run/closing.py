"""What a run tells the user when it ends."""

import shlex

from trainer import run_files
from trainer.store.folder import RunFolder
from trainer.text import printable


def closing_words(folder: RunFolder) -> str:
    """Which file to load, with which trigger, and which checkpoint did best."""
    record, path = folder.record, folder.path
    lines = [f"Done. The results are in {path}; {run_files.REPORT} shows the run."]
    is_lora = record.launched_recipe().method == "lora"
    if is_lora:
        names = [run_files.KOHYA_FILE]
        if record.final_lora:
            names.insert(0, record.final_lora.name)
        if name := next(filter(folder.is_ours, names), None):
            lines.append(f"Load {path / name} in ComfyUI or another image tool.")
    else:
        export = f"fitbooth export {shlex.quote(str(path))} --format merged --out NAME.safetensors"
        lines.append(f"Load {path / run_files.MODEL} in diffusers. For ComfyUI, make one file: {export}")
    if record.triggers:
        lines.append(f"Trigger: {'; '.join(map(printable, record.triggers))}")
    else:
        lines.append("It has no trigger: prompt it in the words of your captions.")
    if record.summary and (best := record.summary.get("best_step")):
        saved = folder.lora_at(best)
        place = path / saved.name if saved else run_files.checkpoint_folder(path, best)
        lines.append(f"Best checkpoint, by validation loss: step {best}, in {place}")
    return "\n".join(lines)
