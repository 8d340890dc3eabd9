"""Small tokenizers, and chat templates that behave as well-known models' do.

Each template has `{% generation %}` markers around what must carry loss. transformers reads them to
make the expected mask, and `without_markers` gives the template that Shardwise must work with.
"""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_CHATML_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + _CHATML_PROMPT
    ),
    # No header for replies, and the system prompt is folded into the first question.
    "llama2": (
        "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% set lead = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if loop.first and system else '' %}"
        "{{ bos_token + '[INST] ' + (lead + m.content) | trim + ' [/INST]' }}{% else %}"
        "{% generation %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endgeneration %}"
        "{% endif %}{% endfor %}"
    ),
    # Content is trimmed, and the end of a turn is not the tokenizer's EOS.
    "llama3": (
        "{{ bos_token }}{% for m in messages %}{{ '<|head|>' + m.role + '<|body|>\n\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot|>"
        "{% endgeneration %}{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|head|>assistant<|body|>\n\n' }}{% endif %}"
    ),
    # The system prompt moves to whichever question is last.
    "mistral": (
        "{% set users = messages | selectattr('role', '==', 'user') | list %}"
        "{% set seen = namespace(users=0) %}{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set seen.users = seen.users + 1 %}[INST]"
        "{% if seen.users == users | length and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}"
        "{% endgeneration %}{% endif %}{% endfor %}"
    ),
    # The assistant goes by another name.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ '<|head|>model\n' }}{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}"
        "{% else %}{{ '<|head|>user\n' + m.content | trim }}<|eot|>{% endif %}{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|head|>model\n' }}{% endif %}"
    ),
    # A finished chat gets an EOS after the last end of turn.
    "phi3": (
        "{% for m in messages %}{{ '<|head|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|eot|>{% endgeneration %}{% else %}{{ m.content }}<|eot|>"
        "{% endif %}{{ '\n' }}{% endfor %}"
        "{{ '<|head|>assistant\n' if add_generation_prompt else eos_token }}"
    ),
    # Only the last reply keeps its reasoning, and it always gets a block for it.
    "qwen3": (
        "{% if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "{% set thought = parts[0].replace('<think>', '') if parts[1:] else m.reasoning_content %}"
        "{{ '<think>\n' + (thought or '') | trim + '\n</think>\n\n' }}{% endif %}"
        "{{ parts[-1].lstrip('\n') }}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
        "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
    ),
}
# Replies have a header, but the template ignores `add_generation_prompt`.
TEMPLATES["no_prompt"] = TEMPLATES["chatml"].removesuffix(_CHATML_PROMPT)
# The prompt opens a block that finished replies lack.
TEMPLATES["open_think"] = TEMPLATES["no_prompt"] + _CHATML_PROMPT.replace("\n", "\n<think>\n")

_SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|head|> <|body|> <|eot|>"


def without_markers(template):
    return template.replace("{% generation %}", "{% if true %}").replace(
        "{% endgeneration %}", "{% endif %}"
    )


def merging_tokenizer(template=None, *, metaspace=False):
    """A BPE that adds BOS and whose tokens span words' edges; `metaspace` as in SentencePiece."""
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(33, 127)), "\n", "\t", "é", "🙂"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL.split(), initial_alphabet=alphabet, show_progress=False
    )
    words = re.findall(" ?[a-z]+", "yes yes no no assistant user system the the think")
    backend.train_from_iterator([*words, "\n\n", "  "], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )
