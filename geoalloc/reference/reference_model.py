"""The reference model: how it is fetched, checked and loaded."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from geoalloc.errors import UserError, require
from geoalloc.machine import cores
from geoalloc.pinned import PinnedFiles
from geoalloc.reference.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles
from geoalloc.reference.purge import one_download
from geoalloc.reference.settings import Reference
from geoalloc.reference.stored_tensors import weight_choices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceModel:
    kind: Literal["hub", "folder", "run"]  # a run is whatever `load_run` reads
    source: ModelFiles
    label: str
    revision: str  # the hub's commit, or a digest of the content
    files: PinnedFiles
    settings: Reference
    card: int | None = None  # the GPU that `reference.device=auto` means, if there is one
    base: "ReferenceModel | None" = None  # the model that an adapter names, if none lies beside it
    unmerged: str | None = None  # the revision under which earlier releases ignored its adapter

    @property
    def location(self) -> str:
        return self.source.location

    @one_download()
    def check(self) -> None:
        """Fail now, without its weights, if the reference is gated or cannot be read."""
        from geoalloc.probes.anatomy import text_blocks
        from geoalloc.reference.pretrained import weightless

        self._device()
        self.fetch(weights=False)
        with self._explained():
            if self._parts[0].kind != "run":
                text_blocks(weightless(self._architecture(), self.settings.trust_remote_code))
            self._tokenizer()
        self.weights()

    @contextmanager
    def loaded(self, *, states_only: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yield the causal LM, in eval mode on its device, and its tokenizer.

        `states_only` promises to read neither its logits nor its weights.
        On exit the weights are freed, and with `reference.purge` what this downloaded is deleted.
        """
        import torch

        from geoalloc.model.device import device_name, has_bfloat16

        device, name = self._device(), self.settings.dtype
        if name == "auto":
            name = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
        log.info("Loading %s in %s on %s (%s).", self.label, name, device, device_name(device))
        with one_download(), ExitStack() as afterwards:
            model = self.model(getattr(torch, name), states_only=states_only)
            with self._explained():
                tokenizer = self._tokenizer()
            if torch.get_num_threads() > cores():
                afterwards.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(cores())
            # The caller's name for the model outlives this block, and training may need the memory.
            afterwards.callback(torch.cuda.empty_cache)
            afterwards.callback(model.to, "meta")
            yield model.to(device).eval(), tokenizer

    def model(self, dtype: Any, *, states_only: bool) -> Any:
        """On the CPU, with its adapter merged."""
        from geoalloc.model.saving import load_run
        from geoalloc.reference.pretrained import load_pretrained, without_adapter

        self.fetch()
        plain, trusted = self._parts[0], self.settings.trust_remote_code
        with self._explained():
            if plain.kind == "run":
                with without_adapter(plain.source.folder) as bare:
                    model = load_run(bare)
                # model.to(dtype) would round the rotary frequencies too.
                for parameter in model.parameters():
                    parameter.data = parameter.data.to(dtype)
            else:
                folder, label = plain.source.folder, plain.location
                model = load_pretrained(folder, label, dtype, trusted=trusted, head=not states_only)
            if ADAPTER_CONFIG in self.source.sizes:
                from geoalloc.reference.adapter import merged

                log.info("Merging the adapter into the weights of %s.", plain.location)
                model = merged(model, self.source.folder, self.location)
        require(
            states_only or not getattr(model, "is_quantized", False),
            f"{self.location} is quantised, so its weights cannot be edited. It can be measured, "
            "but not diagnosed or calibrated. Name the model that it was made from.",
        )
        return model

    def fetch(self, *, weights: bool = True) -> None:
        """Bring a hub model's files into the Hugging Face cache."""
        for part in self._parts:
            source = part.source
            cached = source.first((CONFIG, ADAPTER_CONFIG))
            require(cached or not source.unlisted, str(source.unlisted))
            source.fetch(source.small(), purge=self.settings.purge)
        for source, names in self.weights() if weights else ():
            source.fetch(names, purge=self.settings.purge)

    def weights(self) -> list[tuple[ModelFiles, list[str]]]:
        """The files of the model's weights, and of its adapter's. The rest must be fetched."""
        plain = self._parts[0].source
        wanted = [(plain, weight_choices(plain.folder))]
        if ADAPTER_CONFIG in self.source.sizes:
            wanted.append((self.source, ADAPTER_WEIGHTS))
        for source, choices in wanted:
            first, fault = source.first(choices), f"{source.location} has no {choices[0]}."
            require(first, source.unlisted or f"{fault} Save it with save_pretrained.")
            require(
                self.settings.allow_pickle or ".safetensors" in str(first),
                f"{fault} Its weights are pickled. If you trust them, set "
                "reference.allow_pickle=true.",
            )
        return [(source, source.weights(choices)) for source, choices in wanted]

    @property
    def _parts(self) -> list["ReferenceModel"]:
        """The first holds the config and the full weights."""
        return [self.base, self] if self.base else [self]

    def _device(self) -> Any:
        from geoalloc.model.device import choose_device

        asked = self.settings.device
        asked = "cpu" if asked == "auto" and self.card is None else asked
        return choose_device(asked, "reference.device", self.card or 0)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = (
                    "it needs its own code. To trust that, set reference.trust_remote_code=true."
                )
            raise UserError(f"Cannot load {self.location}: {reason}") from error

    def _tokenizer(self) -> Any:
        """An adapter's own, if it has one, since it may have added tokens."""
        from transformers import AutoTokenizer

        own = self.source.first(("tokenizer.json", "tokenizer_config.json"))
        source = self.source if own else self._parts[0].source
        missing = (
            f"{source.location} has a missing or damaged tokenizer. Save the model's own there."
        )
        trusted = self.settings.trust_remote_code
        config = None
        if self._parts[0].kind != "run":
            # It would read config.json for itself, and reject a pruned model's list of widths.
            config = self._architecture()
            # transformers corrects the tokenizers of some models, which it knows by their hub ids.
            config.name_or_path = self._parts[0].location
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                source.folder, trust_remote_code=trusted, config=config
            )
        except (OSError, ValueError, TypeError) as error:
            if "trust_remote_code" in str(error):
                raise
            raise UserError(missing) from error
        # Given a model's config and no vocabulary, transformers may make up an empty tokenizer.
        require(len(tokenizer) > len(tokenizer.added_tokens_decoder), missing)
        return tokenizer

    def _architecture(self) -> Any:
        from geoalloc.reference.pretrained import architecture

        plain = self._parts[0].source
        return architecture(plain.folder / CONFIG, plain.location, self.settings.trust_remote_code)
