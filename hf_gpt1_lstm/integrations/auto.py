"""Registration of every model with transformers' Auto classes."""

import transformers
from transformers import AutoConfig, AutoProcessor, OpenAIGPTConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_gpt1_lstm.models import modeling_captioner, modeling_gpt1, modeling_lstm, modeling_seq2seq
from hf_gpt1_lstm.models.configuration_captioner import ImageCaptionerConfig
from hf_gpt1_lstm.models.modeling_utils import list_auto_classes
from hf_gpt1_lstm.models.processing_captioner import ImageCaptionerProcessor

# Each model class -> the Auto class that `RemoteCodePreTrainedModel` derives from its name
AUTO_CLASS_BY_MODEL = {
    member: getattr(transformers, member._auto_class)
    for module in (modeling_gpt1, modeling_lstm, modeling_seq2seq, modeling_captioner)
    for member in vars(module).values()
    if hasattr(member, "config_class") and getattr(member, "_auto_class", None)
}


def register_auto_classes() -> None:
    for model_class, auto_class in AUTO_CLASS_BY_MODEL.items():
        AutoConfig.register(model_class.config_class.model_type, model_class.config_class, exist_ok=True)
        for name in list_auto_classes(model_class):
            getattr(transformers, name).register(model_class.config_class, model_class, exist_ok=True)
        if auto_class is transformers.AutoModelForCausalLM:
            # Trainer's label smoothing shifts the labels only for the names in this table, which `register` omits.
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(model_class.__name__, model_class.__name__)
    # The heads that transformers lacks for the released GPT-1. Its own classes stay as they are.
    for mapping, model_class in (
        (transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING, modeling_gpt1.GPT1ForMultipleChoice),
        (transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, modeling_gpt1.GPT1ForTokenClassification),
    ):
        mapping.register(OpenAIGPTConfig, model_class, exist_ok=True)  # type: ignore[arg-type]
    AutoProcessor.register(ImageCaptionerConfig, ImageCaptionerProcessor, exist_ok=True)
