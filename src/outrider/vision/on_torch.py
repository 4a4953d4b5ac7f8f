"""A checkpoint's own preprocessing and encoder, as `transformers` runs them."""

import functools
import inspect
import itertools
from typing import TYPE_CHECKING, Any

from outrider.architectures import architecture_of
from outrider.errors import OutriderError, needs_extra
from outrider.models.checkpoint import Checkpoint
from outrider.models.file_names import IMAGE_SETTINGS
from outrider.models.versions import short_digest
from outrider.models.weights.lora import merge_into
from outrider.sampling.logits import FloatArray
from outrider.vision.encoder import Layout, Rows

with needs_extra("images", "Reading an image with this model"):
    import PIL  # noqa: F401
    import torch
    import transformers
    from transformers.models.auto import image_processing_auto, modeling_auto, processing_auto

if TYPE_CHECKING:
    from PIL.Image import Image

_NOT_FOR_IMAGES = ("language_model", "text_model", "audio_tower", "embed_audio")


class TorchEncoder:
    def __init__(self, checkpoint: Checkpoint, placeholder: str, threads: int) -> None:
        """`placeholder` is what the chat template writes for an image."""
        self._checkpoint, self._threads, folder = checkpoint, threads, checkpoint.folder
        has_settings = any((folder / name).exists() for name in IMAGE_SETTINGS)
        if (hub := checkpoint.hub) and not has_settings:
            hub.download([name for name in IMAGE_SETTINGS if hub.has(name)])
        self._config: Any = transformers.AutoConfig.from_pretrained(folder)
        self._processor = _processor_in(checkpoint, self._config)
        self._placeholder = placeholder or str(self._processor.image_token)
        text_model = architecture_of(checkpoint)
        self.sees_images_whole = text_model.sees_images_whole
        self._has_grids = any(rule.axes for rule in text_model.rules)
        settings = [p.read_bytes() for name in IMAGE_SETTINGS if (p := folder / name).exists()]
        kind = type(self._processor.image_processor).__name__
        self.identity = short_digest((transformers.__version__, kind, settings))

    def layout(self, image: "Image") -> Layout:
        inputs, columns = self._inputs(image), 0
        if self._has_grids:
            merged = self._config.vision_config.spatial_merge_size
            columns = int(inputs["image_grid_thw"][0, 2]) // merged
        layout: Layout = []
        for token, run in itertools.groupby(inputs["input_ids"][0].tolist()):
            is_image, count = token == self._config.image_token_id, len(list(run))
            layout += [Rows(token, count, columns)] if is_image else [token] * count
        return layout

    def encode(self, image: "Image") -> FloatArray:
        torch.set_num_threads(self._threads)
        encode = self._model.get_image_features
        taken = inspect.signature(encode).parameters
        inputs = {name: value for name, value in self._inputs(image).items() if name in taken}
        with torch.inference_mode():
            features = encode(**inputs, return_dict=True).pooler_output
        rows: FloatArray = torch.cat([each.flatten(0, -2) for each in features]).numpy()
        return rows

    def _inputs(self, image: "Image") -> Any:
        return self._processor(
            text=[self._placeholder], images=[image], add_special_tokens=False, return_tensors="pt"
        )

    @functools.cached_property
    def _model(self) -> Any:
        """The model without its text part, whose weights are then never read."""
        whole: Any = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._config)]

        def construct(model: Any, config: Any) -> None:
            whole.__init__(model, config)
            model.lm_head, model.all_tied_weights_keys = None, {}
            for name in _NOT_FOR_IMAGES:
                setattr(model.model, name, None)

        # `transformers` finds the older names of a model's tensors by its class's name and module.
        members = {"__init__": construct, "__module__": whole.__module__, "tie_weights": _nothing}
        trimmed: Any = type(whole.__name__, (whole,), members)
        self._checkpoint.shards(with_encoders=True)
        vars(self._config).pop("quantization_config", None)  # which concerns the text part
        logging: Any = transformers.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # or it lists each tensor that it leaves
        logging.disable_progress_bar()
        try:
            model, report = trimmed.from_pretrained(
                self._checkpoint.folder,
                config=self._config,
                dtype=torch.float32,
                output_loading_info=True,
            )
        finally:
            logging.set_verbosity(verbosity)
        if missing := sorted(report["missing_keys"]):
            raise OutriderError(f"The weights of {self._checkpoint.short_name} lack {missing[0]}.")
        others = (*_NOT_FOR_IMAGES, "lm_head", "mtp")
        unread = [key for key in report["unexpected_keys"] if not any(o in key for o in others)]
        if any("scale" in key for key in unread):
            raise OutriderError(f"{self._checkpoint.short_name} has a quantised image encoder.")
        if adapter := self._checkpoint.adapter:
            merge_into(model.model, adapter.image_encoder_changes(), self._checkpoint.short_name)
        return model.model


def _nothing(*_: object, **__: object) -> None:
    return None


def _processor_in(checkpoint: Checkpoint, config: Any) -> Any:
    """`AutoProcessor` would also load the parts for video and sound, which need more packages."""
    folder = checkpoint.folder
    whole: Any = processing_auto.PROCESSOR_MAPPING[type(config)]
    try:
        settings, _ = whole.get_processor_dict(folder)
        images = image_processing_auto.AutoImageProcessor.from_pretrained(folder)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
        raise OutriderError(
            f"The images of {checkpoint.short_name} need torchvision. "
            "Run: pip install 'outrider[images]'"
        ) from error
    taken = inspect.signature(whole.__init__).parameters
    arguments = {name: value for name, value in settings.items() if name in taken}
    arguments |= dict.fromkeys(whole.get_attributes()) | {"image_processor": images}
    arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    return type(whole.__name__, (whole,), {"check_argument_for_proper_class": _nothing})(
        **arguments
    )
