"""A tiny chat model with one token per byte, and transformers' own greedy text."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.utils.models import build_model, load_reference_model

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def build_byte_tokenizer(chat_template=CHAT_TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=chat_template
    )


def save_chat_checkpoint(directory, **config_overrides):
    tokenizer = build_byte_tokenizer()
    tokenizer.save_pretrained(directory)
    settings = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    build_model("llama", **settings | config_overrides).save_pretrained(directory)


def create_message(content, role="user"):
    return {"role": role, "content": content}


def generate_reference(source, prompt, max_new_tokens):
    """`prompt` is a string, or a list of messages."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    model = load_reference_model(source)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
