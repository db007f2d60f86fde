"""Tiny checkpoints with a tokenizer and a chat template, and transformers' own replies."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.utils.models import BASE_CONFIG, load_reference_model

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}w2 {{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "w3 {{ message.content }} "
    "{% for call in message.tool_calls %}{{ call.function.arguments.city }} {% endfor %}"
    "{% endfor %}w4"
)


def save_word_tokenizer(directory, renamed_words=None, **options):
    """Its words are w0 to w210. `renamed_words` maps token ids to other words."""
    words = {index: f"w{index}" for index in range(BASE_CONFIG["vocab_size"])}
    words |= renamed_words or {}
    backend = Tokenizer(models.WordLevel({word: index for index, word in words.items()}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options.setdefault("chat_template", CHAT_TEMPLATE)
    PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(directory)


def save_chat_checkpoint(model, directory, **options):
    model.save_pretrained(directory)
    save_word_tokenizer(directory, **options)
    return directory


class Reference:
    """Plain transformers, with greedy decoding."""

    def __init__(self, source):
        self.model = load_reference_model(source)
        self.tokenizer = AutoTokenizer.from_pretrained(source)

    def encode_chat(self, messages, **options):
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        return inputs["input_ids"]

    def generate_tokens(self, prompt_ids, count):
        input_ids = torch.tensor([prompt_ids])
        output = self.model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=count,
            do_sample=False,
        )
        return output[0, 1 if self.model.config.is_encoder_decoder else len(prompt_ids) :].tolist()

    def generate_reply(self, messages, count):
        token_ids = self.generate_tokens(self.encode_chat(messages), count)
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)


def create_messages(text):
    return [{"role": "user", "content": text}]
