"""Fetching the parts of a hub model one by one, so that preflight downloads no weights."""

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from trainer.errors import BadInput, Failure
from trainer.models.folder import CONFIG_FILES, choose_weight_files, variant_of, weight_files


@dataclass(frozen=True)
class HubRepository:
    repo: str
    revision: str | None = None

    def configs(self) -> Path:
        return self._download([*CONFIG_FILES.values(), "config.json"])

    def tokenizer(self, name: str) -> Path:
        return self._download([f"{name}/*"]) / name

    def weights(self, component: str, variant: str | None) -> Path:
        """`component` is a subfolder, or empty for the repository's top."""
        prefix = f"{component}/" if component else ""

        folder = self.on_this_machine()
        here = weight_files(folder / component, variant) if folder else []
        try:
            files = huggingface_hub.list_repo_files(self.repo, revision=self.revision)
        except Exception as error:  # the hub's client raises its transport's own types too
            if here:
                return here[0].parent
            raise self._explain(error) from None
        # Unless one is named, the variant that is here already stays in use, as it would without a network.
        variant = variant or (variant_of(here[0].name) if here else None)
        names = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
        return self._download([prefix + name for name in choose_weight_files(names, variant)]) / component

    def on_this_machine(self) -> Path | None:
        """The folder of what has been downloaded so far."""
        for name in ("model_index.json", "config.json"):
            path = huggingface_hub.try_to_load_from_cache(self.repo, name, revision=self.revision)
            if isinstance(path, str):
                return Path(path).parent
        return None

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.repo, revision=self.revision, allow_patterns=patterns))
        except Exception as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> Exception:
        causes = (error, error.__cause__)
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            return BadInput(
                f"{self.repo} is gated, and this account has no access.",
                f"Accept its licence at https://huggingface.co/{self.repo}, then run `hf auth login`.",
            )
        if any(isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError) for cause in causes):
            return BadInput(
                f"{self.repo} is neither a folder here nor a model on the hub"
                + (f" at revision {self.revision}." if self.revision else "."),
                "Check the spelling. For a private model, run `hf auth login`.",
            )
        if isinstance(error, OSError) and error.errno:
            return error
        kind = Failure if isinstance(error, errors.HfHubHTTPError) else BadInput
        return kind(
            f"{self.repo} is not on this machine, and the hub did not supply it ({type(error).__name__}).",
            "Check the network connection and HF_HUB_OFFLINE, or name a local folder.",
        )
